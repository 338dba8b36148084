"""An adapter job's own process. The training happens in `serving`. Standard library only.

python -m trainer.adapters.rider TICKET SOCKET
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
    """A socket's address may have only 107 bytes."""
    folder, name = os.path.split(path)
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{name}"


def ride(ticket: str, path: str) -> int:
    connection, address = socket.socket(socket.AF_UNIX), short_address(path)
    while connection.connect_ex(address):
        time.sleep(0.05)
    connection.sendall(json.dumps(ticket).encode() + b"\n")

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


if __name__ == "__main__":
    sys.exit(ride(*sys.argv[1:]))
