"""An adapter job's own process, a client of `base_process`, which does the training. Standard library only.

python -m trainer.adapters.rider CONFIG SOCKET
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time

# If the shared process dies, the worker knows why, and stops this one with that reason.
ORPHAN_WAIT_S = 60


def short_address(path: "os.PathLike[str] | str") -> str:
    """Return an alias of the path that fits the 107 bytes of a socket address."""
    folder, name = os.path.split(path)
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{name}"


def run_job(config: str, path: str) -> int:
    connection, address = socket.socket(socket.AF_UNIX), short_address(path)
    while connection.connect_ex(address):
        time.sleep(0.05)
    connection.sendall(json.dumps(config).encode() + b"\n")

    def ask_to_stop(*_: object) -> None:
        with contextlib.suppress(OSError):
            connection.sendall(b"stop\n")

    signal.signal(signal.SIGTERM, ask_to_stop)
    with contextlib.suppress(ConnectionError, ValueError):
        for message in map(json.loads, connection.makefile("rb")):
            if isinstance(message, int):
                return message
            print(message, flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print("TrainingError: The process that held the base model has ended.", flush=True)
    time.sleep(ORPHAN_WAIT_S)
    return 1


def main() -> None:
    sys.exit(run_job(*sys.argv[1:]))
