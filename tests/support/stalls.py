"""Clients of a lab's own server that stop reading, or stop sending."""

import asyncio
import contextlib
import os
import socket
import threading
from urllib.parse import urlsplit

from gpufleet.tunnel.dialling import open_stream
from gpufleet.tunnel.messages import Ask


def connect(lab, text, exits):
    address = urlsplit(lab.url)
    client = exits.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect((address.hostname, address.port))
    client.sendall(text)
    return client


def _request(lab, line, token=None, more=""):
    headers = f"Host: localhost\r\nAuthorization: Bearer {token or lab.connection.token}\r\n{more}"
    return f"{line} HTTP/1.1\r\n{headers}\r\n".encode()


@contextlib.contextmanager
def stalled_downloads(lab, path, count):
    with contextlib.ExitStack() as exits:
        yield [connect(lab, _request(lab, f"GET /api/v1{path}"), exits) for _ in range(count)]


@contextlib.contextmanager
def dead_uploads(lab, count, path="/uploads/resumable", token=None, more=""):
    """Each promises a MiB, and sends a little of it."""

    def start():
        line = f"PUT /api/v1{path}?sha256={os.urandom(32).hex()}&size={2**20}"
        return _request(lab, line, token, f"Content-Length: {2**20}\r\n{more}") + bytes(1000)

    with contextlib.ExitStack() as exits:
        yield [connect(lab, start(), exits) for _ in range(count)]


@contextlib.contextmanager
def stalled_commands(connection, job_id, count, command=("cat", "/dev/zero")):
    """Each runs in the job, and nobody reads its output."""

    async def start():
        ask = Ask(target="exec", command=list(command))
        return [(await open_stream(connection, job_id, ask))[0] for _ in range(count)]

    async def close(streams):
        await asyncio.gather(*(stream.close() for stream in streams))

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    streams = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield streams
    finally:
        asyncio.run_coroutine_threadsafe(close(streams), loop).result()
        loop.call_soon_threadsafe(loop.stop)
