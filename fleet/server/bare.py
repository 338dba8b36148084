"""Django without its middleware, for workers and health checks, which need no session, page or host name."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from a2wsgi.wsgi import build_environ
from django.core.handlers.exception import convert_exception_to_response
from django.core.handlers.wsgi import WSGIHandler

from fleet.core.body_limits import Receive, Scope, Send


class BareHandler(WSGIHandler):
    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware: list[Any] = []
        self._exception_middleware: list[Any] = []
        self._middleware_chain = convert_exception_to_response(self._get_response)  # type: ignore[attr-defined]


class InOneGo:
    """For small requests with small answers: one trip to a thread, where a streaming adapter makes five."""

    def __init__(self, handler: WSGIHandler, threads: int) -> None:
        self._handler, self._threads = handler, ThreadPoolExecutor(threads, "heartbeat")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arguments: Any = scope, io.BytesIO((await receive())["body"])
        loop = asyncio.get_running_loop()
        status, headers, body = await loop.run_in_executor(
            self._threads, self._answer, build_environ(*arguments)
        )
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _answer(self, environ: Any) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
        ignore: Any = lambda *_: None  # noqa: E731
        response: Any = self._handler(environ, ignore)
        try:
            response["Content-Length"] = len(response.content)
            headers = [(name.encode(), value.encode("latin-1")) for name, value in response.items()]
            return response.status_code, headers, response.content
        finally:
            response.close()
