"""Running Django on pools of threads, none of which waits for a client to read."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from a2wsgi import WSGIMiddleware
from django.db import close_old_connections

from fleet.core import symptoms
from fleet.core.body_limits import App, Receive, Scope, Send, answer_json, header, until_gone

# A pool is stuck when a request has waited this long for one of its threads.
STUCK_AFTER_S = 10
UPLOADS_AT_ONCE, UPLOADS_OF_ONE_SENDER = 1024, 128

_waiting_since_s: dict[object, float] = {}
_readers = ThreadPoolExecutor(4, "file reader")


def is_stuck() -> bool:
    return time.monotonic() - min(_waiting_since_s.copy().values(), default=float("inf")) > STUCK_AFTER_S


def tell_if_stuck() -> None:
    if is_stuck():
        symptoms.note("threads-stuck")


def pool(django: Any, threads: int) -> App:
    """Run Django on its own threads. Its ASGI handler would spool an upload before checking who sent it."""

    def handle(environ: Any, start_response: Any) -> Any:
        scope = environ["asgi.scope"]
        _waiting_since_s.pop(scope["ticket"], None)
        response = django(environ, start_response)
        if not (response.streaming and "streams" in scope):
            return response
        close_old_connections()
        scope["streams"].append(response)
        return []

    on_threads: Any = WSGIMiddleware(handle, workers=threads)

    async def queued(scope: Scope, receive: Receive, send: Send) -> None:
        _waiting_since_s[ticket := object()] = time.monotonic()
        try:
            await on_threads({**scope, "ticket": ticket}, receive, send)
        finally:
            _waiting_since_s.pop(ticket, None)

    return queued


class _Body:
    """A request's body that gives the database connection back before it waits for the client."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def read(self, size: int) -> Any:
        close_old_connections()
        return self._source.read(size)

    def readline(self, size: int) -> Any:
        close_old_connections()
        return self._source.readline(size)


def upload_pool(django: Any) -> App:
    """Give each upload a thread of its own, with a limit for each sender."""
    under_way = Counter[str]()
    on_threads = pool(
        lambda env, start: django(env | {"wsgi.input": _Body(env["wsgi.input"])}, start), UPLOADS_AT_ONCE
    )

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        sender = header(scope, "authorization") or header(scope, "cookie")
        if under_way[sender] >= UPLOADS_OF_ONE_SENDER:
            detail = f"You have {UPLOADS_OF_ONE_SENDER} uploads under way. Try again when some have ended."
            await answer_json(send, 503, {"detail": detail, "errors": []})
            return
        under_way[sender] += 1
        try:
            await on_threads(scope, receive, send)
        finally:
            under_way[sender] -= 1
            if not under_way[sender]:
                del under_way[sender]

    return limited


async def with_streams(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `app`. If it hands over a streamed body, or the whole answer, send that from the event loop."""
    streams: list[Any] = []
    handovers: list[App] = []

    async def send_all_but_the_end(message: dict[str, Any]) -> None:
        if not (handovers or (streams and message["type"] == "http.response.body")):
            await send(message)

    await app({**scope, "streams": streams, "handovers": handovers}, receive, send_all_but_the_end)
    for answer in handovers:
        await answer(scope, receive, send)
    for response in streams:
        try:
            await _send_blocks(response if scope["method"] != "HEAD" else [], receive, send)
        finally:
            _readers.submit(response.close)


async def _send_blocks(body: Iterable[bytes], receive: Receive, send: Send) -> None:
    blocks: Iterator[bytes] = iter(body)
    loop, gone = asyncio.get_running_loop(), asyncio.create_task(until_gone(receive))
    try:
        while (
            not gone.done()
            and (block := await loop.run_in_executor(_readers, next, blocks, None)) is not None
        ):
            await send({"type": "http.response.body", "body": block, "more_body": True})
        await send({"type": "http.response.body"})
    finally:
        gone.cancel()
