"""The sockets in a launch's folder, by which the worker reaches the job's sessions."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator

from worker.supervisor.folder import LaunchFolder

SESSIONS, TERMINAL = "sessions.socket", "terminal.socket"
PACKET_BYTES = 200 * 1024


@contextlib.contextmanager
def address_of(folder: LaunchFolder, name: str) -> Iterator[str]:
    """Yield a socket's address. It goes by descriptor, as the folder's path may be too long for one."""
    descriptor = os.open(folder.path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def listen(folder: LaunchFolder, name: str) -> socket.socket:
    """Listen on a socket that only the worker's account can reach."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with address_of(folder, name) as address:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
        os.chmod(address, 0o600)
    listener.listen(1024)
    return listener


def tell(peer: socket.socket, **fields: object) -> None:
    peer.send(json.dumps(fields).encode())
