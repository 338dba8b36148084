"""Started by `gpufleet up`, `server`, `backup` and `restore`, which pass their options in the environment."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import django

from gpufleet.connection import is_loopback
from gpufleet.errors import UserError
from gpufleet.files import lock_home

_FOR_PRODUCTION = {
    "GPUFLEET_DATABASE_URL": "postgresql://USER:PASSWORD@HOST/NAME",
    "GPUFLEET_REDIS_URL": "redis://:PASSWORD@HOST",
}


def main() -> None:
    options = json.loads(os.environ.pop("GPUFLEET_OPTIONS"))
    home = Path(options.pop("home")).expanduser().resolve()
    os.environ |= {"GPUFLEET_HOME": str(home), "DJANGO_SETTINGS_MODULE": "fleet.settings"}
    commands = {"up": _up, "server": _server, "backup": _backup, "restore": _restore}
    commands[options.pop("command")](home, options)


def _up(home: Path, options: dict[str, Any]) -> None:
    lock_home(home, "server")
    _set_up_to_serve(options)
    from fleet.server.embedded import up
    from fleet.server.startup import Options

    with_worker, with_demo = options.pop("worker"), options.pop("demo")
    up(Options(**options), with_worker, with_demo)


def _server(home: Path, options: dict[str, Any]) -> None:
    if missing := [f"{name}={form}" for name, form in _FOR_PRODUCTION.items() if not os.environ.get(name)]:
        raise UserError(f"Set {' and '.join(missing)}. To run with neither, use `gpufleet up`.")
    lock_home(home, "server", shared=True)
    os.environ.setdefault("GPUFLEET_LOG_FORMAT", "json")
    os.environ.setdefault("GPUFLEET_LOG_LEVEL", "info")
    _set_up_to_serve(options)
    from fleet.server.production import serve
    from fleet.server.startup import Options

    processes = options.pop("processes")
    serve(Options(**options), processes)


def _backup(home: Path, options: dict[str, Any]) -> None:
    if not (home / "secret_key").exists():
        raise UserError(f"No server has used {home}. Give the server's --home.")
    if not (home / "vault_key").exists():
        # The server has its key in the environment. One made here would pass for it.
        os.environ.setdefault("GPUFLEET_VAULT_KEY", "a backup decrypts nothing")
    django.setup()
    from fleet.maintenance.backup import back_up

    print(back_up(Path(options["file"])))


def _restore(home: Path, options: dict[str, Any]) -> None:
    lock_home(home, "server")
    django.setup()
    from fleet.maintenance.restore import restore

    print(restore(Path(options["file"]), options["pause_queue"]))


def _set_up_to_serve(options: dict[str, Any]) -> None:
    if options["tls_cert"]:
        os.environ["GPUFLEET_TLS"] = "1"
        os.environ["GPUFLEET_TLS_CERT"] = os.path.abspath(options["tls_cert"])
    if is_loopback(options["host"]):
        os.environ.setdefault("GPUFLEET_ALLOWED_HOSTS", f"localhost,127.0.0.1,[::1],{options['host']}")
    elif not os.environ.get("GPUFLEET_PUBLIC_URL"):
        os.environ.setdefault("GPUFLEET_ALLOWED_HOSTS", "*")
    django.setup()


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
