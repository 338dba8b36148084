"""The WebSocket that tells open pages what changed. They then fetch the change over HTTP."""

from typing import Any
from urllib.parse import urlsplit

from channels.auth import AuthMiddlewareStack
from channels.generic.websocket import AsyncJsonWebsocketConsumer

from fleet.core import notify
from fleet.core.body_limits import header


class Changes(AsyncJsonWebsocketConsumer):  # type: ignore[misc]
    groups = [notify.GROUP]

    async def connect(self) -> None:
        # Browsers send our cookie along with any site's socket, so the page must be one of ours.
        same_origin = urlsplit(header(self.scope, "origin")).netloc == header(self.scope, "host")
        if same_origin and self.scope["user"].is_authenticated:
            await self.accept()
        else:
            await self.close()

    async def receive(self, **_: Any) -> None:
        """Answer the ping by which a page detects a dead connection, and renew its subscription."""
        await self.channel_layer.group_add(notify.GROUP, self.channel_name)
        await self.send_json([])

    async def dispatch(self, message: dict[str, Any]) -> None:
        """Forward changes directly, as Channels would first close old database connections in a thread."""
        if message["type"] == "changed":
            await self.send_json(message["topics"])
        else:
            await super().dispatch(message)


sockets = AuthMiddlewareStack(Changes.as_asgi())
