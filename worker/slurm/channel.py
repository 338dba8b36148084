"""Connections between a batch job's programs. Each end proves that it knows the job's key."""

import contextlib
import socket
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from worker.slurm.job import Address

CONNECT_S = 30


class Channel:
    """Messages may be sent from any thread."""

    def __init__(self, connected: socket.socket, key: str, is_caller: bool) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_host: str = connected.getsockname()[0]
        self._connection: Connection[Any, Any] = Connection(connected.detach())
        self._sending = threading.Lock()
        try:
            for prove in (answer_challenge, deliver_challenge)[:: 1 if is_caller else -1]:
                prove(self._connection, key.encode())
        except (AuthenticationError, AssertionError, EOFError):
            raise ConnectionError("what answered is not this job") from None

    def send(self, *message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def tell(self, *message: object) -> None:
        """Send a message that does not matter if the other end has gone."""
        with contextlib.suppress(OSError):
            self.send(*message)

    def receive(self) -> tuple[Any, ...]:
        return tuple(self._connection.recv())

    def close(self) -> None:
        self._connection.close()


def call(address: Address, key: str) -> Channel:
    return Channel(socket.create_connection((address[0], address[1]), CONNECT_S), key, is_caller=True)


def listen(host: str, port: int = 0) -> socket.socket:
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
    )


def serve(listener: socket.socket, key: str, handle: Callable[[Channel], None]) -> None:
    """Give each caller a thread, until the listener is shut down."""

    def answer(connected: socket.socket) -> None:
        with (
            contextlib.suppress(OSError, EOFError),
            contextlib.closing(Channel(connected, key, False)) as channel,
        ):
            handle(channel)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(answer, listener.accept()[0])

    in_background(accept)


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
