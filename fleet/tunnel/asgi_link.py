"""A WebSocket that this server has accepted, as one end of a tunnel."""

import asyncio
import contextlib
import json

from fleet.core.body_limits import Receive, Scope, Send, answer_json
from gpufleet.tunnel.stream import Closed


class AsgiLink:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.closed = asyncio.Event()

    @classmethod
    async def accept(cls, receive: Receive, send: Send, subprotocol: str | None = None) -> "AsgiLink":
        await receive()
        await send({"type": "websocket.accept", "subprotocol": subprotocol})
        return cls(receive, send)

    async def send(self, message: str | bytes) -> None:
        try:
            await self._send(
                {"type": "websocket.send", "text" if isinstance(message, str) else "bytes": message}
            )
        except (OSError, RuntimeError):
            raise Closed from None

    async def receive(self) -> str | bytes:
        event = await self._receive()
        if event["type"] != "websocket.receive":
            raise Closed
        message: str | bytes = event["bytes"] if event.get("text") is None else event["text"]
        return message

    async def close(self, code: int = 1000, reason: str = "") -> None:
        try:
            with contextlib.suppress(OSError, RuntimeError):
                await self._send({"type": "websocket.close", "code": code, "reason": reason})
        finally:
            self.closed.set()


async def refuse(scope: Scope, send: Send, status: int, detail: str) -> None:
    """Answer a request, or a WebSocket's handshake, with an error as the REST API words it."""
    error = {"detail": detail, "errors": []}
    if scope["type"] == "http":
        return await answer_json(send, status, error)
    headers = [(b"content-type", b"application/json")]
    await send({"type": "websocket.http.response.start", "status": status, "headers": headers})
    return await send({"type": "websocket.http.response.body", "body": json.dumps(error).encode()})
