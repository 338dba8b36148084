"""Reading and writing non-blocking pipes and terminals on the event loop."""

import asyncio
import os
from collections.abc import Awaitable, Callable


async def _until_ready(descriptor: int, add: Callable[..., object], remove: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


async def read(descriptor: int, most_bytes: int) -> bytes:
    loop = asyncio.get_running_loop()
    while True:
        # Waiting first lets other sessions have their turn, however fast this one is.
        await _until_ready(descriptor, loop.add_reader, loop.remove_reader)
        try:
            return os.read(descriptor, most_bytes)
        except BlockingIOError:
            continue


async def write_all(descriptor: int, data: bytes) -> None:
    loop, left = asyncio.get_running_loop(), memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            await _until_ready(descriptor, loop.add_writer, loop.remove_writer)


async def all_of(*steps: Awaitable[object]) -> None:
    """Run the steps to their ends. If one fails, the others have stopped by the time that it raises."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
