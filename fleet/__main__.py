"""Started by `gpufleet up`, which passes its options as JSON in the environment."""

import json
import os
import sys
from pathlib import Path

from gpufleet.connection import is_loopback
from gpufleet.errors import UserError
from gpufleet.files import lock_home


def main() -> None:
    options = json.loads(os.environ.pop("GPUFLEET_OPTIONS"))
    home = Path(options.pop("home")).expanduser().resolve()
    lock_home(home, "server")
    os.environ |= {"GPUFLEET_HOME": str(home), "DJANGO_SETTINGS_MODULE": "fleet.settings"}
    if options["tls_cert"]:
        os.environ["GPUFLEET_TLS"] = "1"
    if not is_loopback(options["host"]):
        os.environ.setdefault("GPUFLEET_ALLOWED_HOSTS", "*")
    else:
        os.environ.setdefault("GPUFLEET_ALLOWED_HOSTS", f"localhost,127.0.0.1,[::1],{options['host']}")

    import django

    django.setup()
    from fleet.up.start import Options, up

    up(Options(**options))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
