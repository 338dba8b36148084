"""Choosing a free port for a job, and finding the ports that a job listens on."""

import contextlib
import ipaddress
import os
import random
import socket
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from gpufleet.errors import UserError
from worker.supervisor import processes

# Below the ports that the kernel hands out, and those of gangs and of the server's own services.
PORTS = range(10_000, 18_000)
_LISTENING = "0A"
_given: deque[int] = deque(maxlen=1000)
"""A job may take minutes to listen, and until then its port looks free."""


def free_port() -> int:
    for port in random.sample(PORTS, 200):
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            if port not in _given:
                _given.append(port)
                return port
    raise UserError(f"This node has no free port from {PORTS[0]} to {PORTS[-1]}.")


def _listeners(port: int) -> Iterator[tuple[str, str]]:
    """Yield each socket that listens on the port, as its name in /proc and the address to reach it at."""
    wanted = f":{port:04X} "
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), Path("/proc/net", table).open() as lines:
            for fields in (line.split() for line in lines if wanted in line):
                if fields[3] == _LISTENING and f"{fields[1]} ".endswith(wanted):
                    raw = bytes.fromhex(fields[1].partition(":")[0])
                    words = (int.from_bytes(raw[at : at + 4]) for at in range(0, len(raw), 4))
                    address = ipaddress.ip_address(
                        b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                    )
                    loopback = "127.0.0.1" if address.version == 4 else "::1"
                    yield f"socket:[{fields[9]}]", loopback if address.is_unspecified else str(address)


class JobPorts:
    """Tells a job's own listeners from those of the host and of other jobs."""

    def __init__(self, launch_id: str) -> None:
        self._launch_id = launch_id
        self._found: dict[int, tuple[str, str, str]] = {}
        """By port: the descriptor's path in /proc, its socket, and its address."""

    def address_of(self, port: int, supervisor_pid: int) -> str | None:
        """Return the address at which the job listens on the port, or None if it doesn't."""
        with contextlib.suppress(KeyError, OSError):
            path, name, address = self._found[port]
            if os.readlink(path) == name:
                return address
        listeners = dict(_listeners(port))
        for process in self._processes(supervisor_pid) if listeners else ():
            with contextlib.suppress(OSError):
                for path in (entry.path for entry in os.scandir(f"/proc/{process.pid}/fd")):
                    with contextlib.suppress(OSError):
                        if (name := os.readlink(path)) in listeners:
                            self._found[port] = path, name, listeners[name]
                            return listeners[name]
        return None

    def _processes(self, supervisor_pid: int) -> Iterator[processes.Process]:
        yield from processes.descendants(supervisor_pid)
        yield from processes.marked_with(self._launch_id)  # Docker's daemon starts a container's.
