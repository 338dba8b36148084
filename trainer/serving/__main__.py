"""Serves a base and its adapters on 127.0.0.1:$PORT, to callers that have $GPUFLEET_SERVICE_KEY.

python -P -m trainer.serving CONFIG.json [--vram-mb=N]
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from gpufleet.connection import find_connection
from gpufleet.errors import UserError
from gpufleet.service_spec import KEY_VARIABLE, PORT_VARIABLE, ModelServerSpec

from ..errors import TrainingError, format_error
from .loading import load_service
from .server import Server


def _end_now(folder: str) -> None:
    """Remove the adapters and exit. Nothing else needs saving, and torch takes seconds to shut down."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(128 + signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("config", type=Path)
    parser.add_argument("--vram-mb", type=int, help="the job's share of its card, if it has only a share")
    arguments = parser.parse_args()
    spec = ModelServerSpec.model_validate_json(arguments.config.read_bytes())
    port, key = os.environ.get(PORT_VARIABLE, ""), os.environ.get(KEY_VARIABLE)
    if not (port.isdecimal() and key):
        raise TrainingError(f"The model server needs {PORT_VARIABLE} and {KEY_VARIABLE}. Set both.")
    with tempfile.TemporaryDirectory(prefix="gpufleet-adapters-", ignore_cleanup_errors=True) as folder:
        signal.signal(signal.SIGTERM, lambda *_: _end_now(folder))
        service = load_service(spec, find_connection(), Path(folder), arguments.vram_mb)
        try:
            server = Server(int(port), key, service)
        except OSError as error:
            raise TrainingError(f"Can't listen on port {port} ({error.strerror}). Start it again.") from None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(f"Ready, for up to {spec.max_batch} requests at once.", flush=True)
        service.engine.run()


if __name__ == "__main__":
    try:
        main()
    except (TrainingError, UserError) as error:
        sys.exit(format_error(error))
