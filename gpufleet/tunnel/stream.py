"""One end of a tunnel: data and control messages over a WebSocket, with flow control from end to end.

A sender has at most `WINDOW` bytes unacknowledged. So a reader that pauses fills no socket on the way, pings
still pass, and the server holds nothing for it.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, Self

from pydantic import ValidationError
from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

from gpufleet.errors import UserError
from gpufleet.tunnel.messages import MAIN, Control, Data

CHUNK_BYTES = 256 * 1024
WINDOW_BYTES = 8 * CHUNK_BYTES
MAX_MESSAGE_BYTES = 2 * CHUNK_BYTES
# Each message counts this much besides its data, so that many small ones fill the window too.
OVERHEAD_BYTES = 100
FINISH_WITHIN_S = 600


class Closed(ConnectionError):
    """The other end has gone."""


class TunnelError(UserError):
    """A tunnel could not be opened. `status` is as in HTTP."""

    def __init__(self, text: str, status: int = 409) -> None:
        super().__init__(text)
        self.status = status


class Link(Protocol):
    """A WebSocket. Its methods raise `Closed`."""

    async def send(self, message: str | bytes) -> None: ...
    async def receive(self) -> str | bytes: ...
    async def close(self) -> None: ...


class SocketLink:
    """A connection of the websockets library, as a `Link`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def send(self, message: str | bytes) -> None:
        try:
            await self._connection.send(message)
        except ConnectionClosed:
            raise Closed from None

    async def receive(self) -> str | bytes:
        try:
            return await self._connection.recv()
        except ConnectionClosed:
            raise Closed from None

    async def close(self) -> None:
        await self._connection.close()


class Stream:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._inbox: asyncio.Queue[tuple[Data | Control | None, int]] = asyncio.Queue()
        self._credit, self._held, self._consumed = WINDOW_BYTES, 0, 0
        self._has_credit, self._has_room = asyncio.Event(), asyncio.Event()
        self.closed = asyncio.Event()
        self._reading = asyncio.create_task(self._keep_reading())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._reading.cancel()
        await self._link.close()

    async def finish(self) -> None:
        """Have the other end close, once it has had all. Closing here could drop what is still on its way."""
        with contextlib.suppress(Closed, TimeoutError):
            async with asyncio.timeout(FINISH_WITHIN_S):
                await self.tell(last=True)
                await self.closed.wait()

    @property
    def has_news(self) -> bool:
        """Tell whether `read` would return, or raise, at once."""
        return not self._inbox.empty()

    async def opened(self) -> Control:
        """Wait for the worker's answer to a request. Raise `TunnelError` unless it is ready."""
        try:
            answer = await self.read()
        except Closed:
            answer = None
        except asyncio.CancelledError:
            await self.close()
            raise
        if isinstance(answer, Control) and answer.ready:
            return answer
        await self.close()
        if isinstance(answer, Control) and answer.error:
            raise TunnelError(answer.error, answer.status)
        raise TunnelError("The connection to the job was lost. Try again.", 503)

    async def write(self, payload: bytes, channel: int = MAIN) -> None:
        for at in range(0, len(payload), CHUNK_BYTES):
            while self._credit <= 0 and not self.closed.is_set():
                self._has_credit.clear()
                await self._has_credit.wait()
            chunk = payload[at : at + CHUNK_BYTES]
            self._credit -= len(chunk) + OVERHEAD_BYTES
            await self._link.send(bytes([channel]) + chunk)

    async def tell(self, **fields: Any) -> None:
        await self._link.send(Control(**fields).model_dump_json(exclude_defaults=True))

    async def read(self) -> Data | Control:
        """Return the next message, and acknowledge the earlier ones. Raise `Closed` after the last."""
        if self._consumed >= CHUNK_BYTES:
            consumed, self._consumed = self._consumed, 0
            with contextlib.suppress(Closed):
                await self.tell(ack=consumed)
        message, cost = await self._inbox.get()
        if message is None:
            self._inbox.put_nowait((None, 0))
            raise Closed
        self._held -= cost
        self._has_room.set()
        self._consumed += len(message.payload) + OVERHEAD_BYTES if isinstance(message, Data) else 0
        return message

    async def read_bytes(self) -> bytes:
        """Return the next data, or nothing at its end."""
        while not isinstance(message := await self.read(), Data) or not message.payload:
            if isinstance(message, Control) and message.eof:
                return b""
        return message.payload

    async def _keep_reading(self) -> None:
        try:
            while raw := await self._link.receive():
                message = Control.model_validate_json(raw) if isinstance(raw, str) else Data(raw[0], raw[1:])
                if isinstance(message, Control) and message.last:
                    break
                if isinstance(message, Control) and message.ack:
                    self._credit += message.ack
                    self._has_credit.set()
                    continue
                self._inbox.put_nowait((message, cost := len(raw) + OVERHEAD_BYTES))
                self._held += cost
                while self._held > 2 * WINDOW_BYTES:  # A peer that ignores the window is left to TCP.
                    self._has_room.clear()
                    await self._has_room.wait()
        except (Closed, ValidationError):
            pass
        finally:
            self.closed.set()
            self._has_credit.set()
            self._inbox.put_nowait((None, 0))
        await self._link.close()


async def first_of(*steps: Awaitable[object]) -> None:
    """Run the steps until one ends, and cancel the others. A lost connection counts as an end."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception) and not isinstance(result, ConnectionError):
            raise result


async def relay(one: Link, other: Link) -> None:
    """Pass messages both ways, as they are, until either end closes."""

    async def copy(source: Link, target: Link) -> None:
        while True:
            message = await source.receive()
            # What the target sent before it closed is still to be passed on, by the other copy.
            with contextlib.suppress(Closed):
                await target.send(message)

    await first_of(copy(one, other), copy(other, one))


async def bridge(
    stream: Stream,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    on_traffic: Callable[[bool], object] = lambda is_inward: None,
) -> None:
    """Join a stream to a socket, until both directions have ended or either side is lost."""

    async def outward() -> None:
        with contextlib.suppress(Closed):
            while data := await reader.read(CHUNK_BYTES):
                on_traffic(False)
                await stream.write(data)
            await stream.tell(eof=True)

    async def inward() -> None:
        while data := await stream.read_bytes():
            on_traffic(True)
            writer.write(data)
            await writer.drain()
        with contextlib.suppress(OSError):
            writer.write_eof()
        await first_of(asyncio.shield(sending), stream.closed.wait())

    async def until_reset() -> None:
        await sending
        await asyncio.Future()

    sending = asyncio.create_task(outward())
    try:
        await first_of(inward(), until_reset())
    finally:
        writer.close()
