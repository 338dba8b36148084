"""This process's standard streams, for the event loop. They may be terminals, pipes or files."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator

from gpufleet.tunnel.messages import MAIN, Data
from gpufleet.tunnel.stream import CHUNK_BYTES


def start_reading() -> asyncio.Queue[bytes]:
    """Return a queue of what comes on standard input. Its last item is empty."""
    loop, typed = asyncio.get_running_loop(), asyncio.Queue[bytes](4)

    def read() -> bytes:
        with contextlib.suppress(OSError):
            return os.read(0, CHUNK_BYTES)
        return b""

    def keep_reading() -> None:
        with contextlib.suppress(BaseException):  # The loop has ended.
            while True:
                asyncio.run_coroutine_threadsafe(typed.put(data := read()), loop).result()
                if not data:
                    return

    threading.Thread(target=keep_reading, daemon=True).start()
    return typed


async def standard_input() -> AsyncIterator[bytes]:
    typed = start_reading()
    while data := await typed.get():
        yield data


def _write_all(descriptor: int, data: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)


async def write(descriptor: int, data: bytes) -> None:
    """Write on a thread, so that the connection's pings are answered while a pager has stopped reading."""
    await asyncio.to_thread(_write_all, descriptor, data)


async def show(data: Data) -> None:
    await write(1 if data.channel == MAIN else 2, data.payload)
