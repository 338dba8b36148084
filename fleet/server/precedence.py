"""Letting people's calls go ahead of the workers' reports.

Threads share one interpreter, so a call beside a stream of reports waits for them at every statement.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

# A call that takes longer is a download, or waits for something else.
HEAD_START_S = 0.5


class Precedence:
    """For the event loop alone."""

    def __init__(self, reports_at_once: int) -> None:
        self._calls: set[object] = set()
        self._quiet, self._handles = asyncio.Event(), asyncio.Semaphore(reports_at_once)
        self._quiet.set()

    @contextmanager
    def call(self) -> Iterator[None]:
        self._calls.add(key := object())
        self._quiet.clear()
        timer = asyncio.get_running_loop().call_later(HEAD_START_S, self._forget, key)
        try:
            yield
        finally:
            timer.cancel()
            self._forget(key)

    def _forget(self, key: object) -> None:
        self._calls.discard(key)
        if not self._calls:
            self._quiet.set()

    @asynccontextmanager
    async def report(self, patience_s: float) -> AsyncIterator[None]:
        """Its patience runs from its arrival, so no number of calls lowers how many reports are taken."""
        deadline_s = asyncio.get_running_loop().time() + patience_s
        async with self._handles:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline_s):
                    await self._quiet.wait()
            yield
