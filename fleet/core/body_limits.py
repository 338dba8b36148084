"""Limits on request bodies, applied before a thread is spent on them."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from django.conf import settings

from gpufleet.units import MIB, show_bytes

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

DEFAULT_LIMIT = MIB
_USE_UPLOADS = "send code and data sets to POST /api/v1/uploads"
_LIMITS = {
    "/api/v1/worker/sync": 24 * MIB,
    "/api/v1/nodes/import": 4 * MIB,
    "/api/v1/uploads/selection": 16 * MIB,
    "/openai/v1/chat/completions": 8 * MIB,
    "/openai/v1/completions": 8 * MIB,
    "/admin/inventory/node/import": 16 * MIB,
}
_MANIFEST, _MANIFEST_LIMIT = re.compile(r"/api/v1/worker/launches/[^/]+/(manifests|checkpoints)/"), 8 * MIB
# These check the sender first, then the length, and stream the body to disk.
STREAMED = re.compile(r"/api/v1/uploads(/resumable)?$|/api/v1/worker/launches/[^/]+/files/")


def header(scope: Scope, name: str) -> str:
    wanted = name.lower().encode()
    return next((value.decode("latin-1") for key, value in scope["headers"] if key == wanted), "")


async def answer_json(send: Send, status: int, data: object) -> None:
    body = json.dumps(data).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def until_gone(receive: Receive) -> None:
    """Wait until the client hangs up."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _giving_up_on_silence(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Treat a client whose body stops coming as gone, and close its connection after the answer."""
    is_silent = False

    async def receive_in_time() -> dict[str, Any]:
        nonlocal is_silent
        try:
            async with asyncio.timeout(settings.STALL_TIMEOUT_S):
                return await receive()
        except TimeoutError:
            is_silent = True
            return {"type": "http.disconnect"}

    async def send_and_close(message: dict[str, Any]) -> None:
        if is_silent and "headers" in message:
            message = {**message, "status": 408, "headers": [*message["headers"], (b"connection", b"close")]}
        await send(message)

    return receive_in_time, send_and_close


def limit_bodies(app: App) -> App:
    """Wrap `app` so that it gets a body whole, and one that is over its limit is answered with 413."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        # WSGI can't tell X_User from X-User, so the first could pass for a header that a proxy has set.
        scope = {**scope, "headers": [pair for pair in scope["headers"] if b"_" not in pair[0]]}
        receive, send = _giving_up_on_silence(receive, send)
        if scope["method"] in ("PUT", "POST") and STREAMED.match(scope["path"]):
            await app(scope, receive, send)
            return
        limit = (
            _MANIFEST_LIMIT if _MANIFEST.match(scope["path"]) else _LIMITS.get(scope["path"], DEFAULT_LIMIT)
        )
        too_large = int(header(scope, "content-length") or 0) > limit
        body, more = bytearray(), True
        while more and not too_large:
            message = await receive()
            if message["type"] == "http.disconnect":
                await answer_json(send, 408, {"detail": "body: stopped coming; send it again", "errors": []})
                return
            body += message.get("body", b"")
            more, too_large = message.get("more_body", False), len(body) > limit
        if too_large:
            remedy = "split it" if limit != DEFAULT_LIMIT else _USE_UPLOADS
            advice = f"is over {show_bytes(limit)}; {remedy}"
            errors = [{"field": "body", "message": advice}]
            await answer_json(send, 413, {"detail": f"body: {advice}", "errors": errors})
            return

        async def replay() -> dict[str, Any]:
            return {"type": "http.request", "body": bytes(body)}

        headers = [one for one in scope["headers"] if one[0] not in (b"content-length", b"transfer-encoding")]
        await app({**scope, "headers": [*headers, (b"content-length", b"%d" % len(body))]}, replay, send)

    return limited
