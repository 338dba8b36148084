"""The whole server as one ASGI application: pages, API, WebSockets, broker and background loops."""

import asyncio
import gc
import os
import sys
from typing import Any

from a2wsgi import WSGIMiddleware
from django.core.wsgi import get_wsgi_application

from fleet.web.bodies import Receive, Scope, Send, limit_bodies
from gpufleet.connection import API

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleet.settings")
_django: Any = get_wsgi_application()

from fleet import background, news  # noqa: E402 (these need Django's apps to be loaded)
from fleet.dashboard.sockets import sockets  # noqa: E402
from fleet.jobs import mailboxes  # noqa: E402

# Django runs on thread pools rather than its ASGI handler, which would spool a whole upload before
# checking who sent it and open a database connection for each request. Heartbeats have a pool of their
# own, so that no number of slow downloads makes a node look offline.
_heartbeats = limit_bodies(WSGIMiddleware(_django, workers=4))
_everything_else = limit_bodies(WSGIMiddleware(_django, workers=24))
OUTSIDE_DJANGO = {("websocket", "/live"): sockets, ("http", f"{API}/worker/messages"): mailboxes.long_poll}


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await _lifespan(receive, send)
    elif own := OUTSIDE_DJANGO.get((scope["type"], scope["path"])):
        await own(scope, receive, send)
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    elif scope["path"] == f"{API}/worker/sync":
        await _heartbeats(scope, receive, send)
    else:
        await _everything_else(scope, receive, send)


async def _lifespan(receive: Receive, send: Send) -> None:
    await receive()
    mailboxes.open_on(asyncio.get_running_loop())
    broadcasting = asyncio.create_task(news.broadcast())
    background.start()
    # A full collection would otherwise walk all of Django now and then, and stall every request meanwhile.
    gc.freeze()
    gc.set_threshold(20_000)
    # A request gives up the GIL at each row that it reads, and waits this long if the planner is at work.
    sys.setswitchinterval(0.0005)
    await send({"type": "lifespan.startup.complete"})
    await receive()
    broadcasting.cancel()
    await send({"type": "lifespan.shutdown.complete"})
