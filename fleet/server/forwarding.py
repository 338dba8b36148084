"""Passing a request on to another of the server's processes, over a socket in a private folder.

Threads share one interpreter, so people's calls would wait for heartbeats and large pages beside them.
"""

import asyncio
import os
import pickle
import socket
from functools import partial
from typing import Any

from fleet.core.body_limits import App, Receive, Scope, Send

_PASSED = ("type", "http_version", "method", "scheme", "path", "query_string", "headers", "client", "server")
ANSWER_WITHIN_S = 30

addresses: dict[str, str] = {}
"""The socket of each process that takes requests of one class. Under `gpufleet up` there is none."""


def to(name: str, app: App) -> App:
    """Wrap `app` so that the process `name` answers in its place, if there is one and it does."""

    async def forwarding(scope: Scope, receive: Receive, send: Send) -> None:
        messages = await _ask(addresses[name], scope, await receive()) if name in addresses else []
        for message in messages:
            await send(message)
        if not messages:
            await app(scope, receive, send)

    return forwarding


async def _ask(address: str, scope: Scope, body: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        reader, writer = await asyncio.open_unix_connection(address)
        try:
            writer.write(pickle.dumps(({key: scope[key] for key in _PASSED}, body)))
            writer.write_eof()
            return list(pickle.loads(await asyncio.wait_for(reader.read(), ANSWER_WITHIN_S)))
        finally:
            writer.close()
    except (OSError, EOFError, pickle.UnpicklingError):
        return []


def listen(folder: str, name: str) -> socket.socket:
    """Open the socket of the process `name`. It is found by descriptor, so no other folder stands in."""
    addresses[name] = f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{name}"
    return socket.create_server(addresses[name], family=socket.AF_UNIX, backlog=2048)


async def serve(listener: socket.socket, app: App) -> None:
    """Answer the requests that are passed to `listener`, for ever."""
    await (
        await asyncio.start_unix_server(partial(_answer, app), sock=listener, backlog=2048)
    ).serve_forever()


async def _answer(app: App, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    messages: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    try:
        scope, body = pickle.loads(await reader.read())
        await app(scope, lambda: asyncio.sleep(0, body), messages.put)
        writer.write(pickle.dumps([messages.get_nowait() for _ in range(messages.qsize())]))
    finally:
        writer.close()
