"""HTTP requests to a job's own port, over tunnels that are kept for the next request."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import cache
from typing import Any
from uuid import UUID

import httpcore2
from django.conf import settings
from django.utils.crypto import salted_hmac

from fleet.core.body_limits import Send
from fleet.jobs.models import Launch
from fleet.tunnel import meeting
from gpufleet.tunnel.messages import Request
from gpufleet.tunnel.stream import Closed, Stream, TunnelError, bridge

Headers = list[tuple[bytes, bytes]]
HOP_BY_HOP = frozenset((b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"))
_BROKEN = (httpcore2.NetworkError, httpcore2.ProtocolError)


def key_of(launch: Launch) -> str:
    """Return the secret that the launch's program is given, and that every request to it carries."""
    return salted_hmac("service key", str(launch.pk), algorithm="sha256").hexdigest()


class _Connection(httpcore2.AsyncNetworkStream):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return await self._stream.read_bytes()
        except Closed:
            raise httpcore2.ReadError from None

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            await asyncio.wait_for(self._stream.write(buffer), settings.STALL_TIMEOUT_S)
        except (Closed, TimeoutError):
            await self._stream.close()
            raise httpcore2.WriteError from None

    async def aclose(self) -> None:
        await self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.has_news if info == "is_readable" else None


class _Tunnels(httpcore2.AsyncNetworkBackend):
    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> _Connection:
        """Connect to the launch that `host` names, as LAUNCH.NODE."""
        launch, _dot, node = host.partition(".")
        request = Request(launch=UUID(launch), target="port", pooled=True)
        return _Connection((await meeting.open_stream(int(node), request))[0])


@cache
def _pool() -> httpcore2.AsyncConnectionPool:
    return httpcore2.AsyncConnectionPool(
        network_backend=_Tunnels(), max_connections=None, max_keepalive_connections=500, keepalive_expiry=60
    )


@contextlib.asynccontextmanager
async def request(
    launch: Launch, method: str, target: bytes, headers: Headers, body: bytes | AsyncIterable[bytes]
) -> AsyncIterator[httpcore2.Response]:
    """Yield the job's response, or raise `TunnelError` if there is none."""
    url = httpcore2.URL(scheme="http", host=f"{launch.pk}.{launch.node_id}", target=target)
    sent = httpcore2.Request(method, url, headers=headers, content=body)
    # The job may have closed a kept connection just now. Only a request that changes nothing is sent again.
    for is_last in (False, True) if method in ("GET", "HEAD") and isinstance(body, bytes) else (True,):
        try:
            response = await _pool().handle_async_request(sent)
            break
        except _BROKEN as error:
            if is_last:
                raise TunnelError(f"The job gave no valid HTTP answer. {error}".strip(), 502) from None
    try:
        yield response
    finally:
        await response.aclose()


async def pass_on(response: httpcore2.Response, headers: Iterable[tuple[bytes, bytes]], send: Send) -> None:
    """Send a job's response to the client as it comes. One that breaks off stays unfinished."""
    kept = [(name.lower(), value) for name, value in headers if name.lower() not in {*HOP_BY_HOP, b"date"}]
    start = {"status": response.status, "headers": [*kept, (b"x-accel-buffering", b"no")]}
    await send({"type": "http.response.start", **start})
    with contextlib.suppress(*_BROKEN):
        async for block in response.aiter_stream():
            await send({"type": "http.response.body", "body": block, "more_body": True})
        await send({"type": "http.response.body"})


@contextlib.asynccontextmanager
async def as_socket(launch: Launch) -> AsyncIterator[socket.socket]:
    """Yield a socket that leads to the job's port, for a library that needs a real one."""
    stream, _ = await meeting.open_stream(launch.node_id, Request(launch=launch.pk, target="port"))
    ours, theirs = socket.socketpair()
    async with stream:
        joined = asyncio.create_task(bridge(stream, *await asyncio.open_connection(sock=ours)))
        try:
            yield theirs
        finally:
            joined.cancel()
