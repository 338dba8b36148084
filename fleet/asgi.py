"""Pages, API, WebSockets and the workers' routes, as one ASGI application. `fleet.server` serves it."""

import asyncio
import os
import re
from contextlib import nullcontext
from typing import Any

from a2wsgi import WSGIMiddleware
from django.core.wsgi import get_wsgi_application

from fleet.core.body_limits import Receive, Scope, Send, header, limit_bodies
from fleet.server.bare import BareHandler, InOneGo
from fleet.server.precedence import Precedence
from fleet.server.turns import LongReadsInTurn
from gpufleet.connection import API
from gpufleet.wire import MACHINE_HEADER

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleet.settings")
_django: Any = get_wsgi_application()

from fleet.cluster import intervals  # noqa: E402
from fleet.core import notify  # noqa: E402 (these need Django's apps to be loaded)
from fleet.dashboard.consumers import sockets  # noqa: E402
from fleet.messaging import longpoll  # noqa: E402
from fleet.server import (
    background,
    backlog,
    relay,
)

# Django runs on thread pools rather than its ASGI handler, which would spool a whole upload before
# checking who sent it and open a database connection for each request. Heartbeats have a pool of their
# own, so that no number of slow downloads makes a node look offline.
_bare: Any = BareHandler()
_answer_sync = InOneGo(_bare, threads=3)
_precedence = Precedence(reports_at_once=3)
_claims = limit_bodies(InOneGo(_bare, threads=2))
_transfers = limit_bodies(WSGIMiddleware(_bare, workers=10))
_people = limit_bodies(WSGIMiddleware(LongReadsInTurn(_django), workers=24))
# A thread each, so that the process still shows as alive while the database keeps the others waiting.
_checks = {path: limit_bodies(InOneGo(_bare, threads=1)) for path in ("/healthz", "/readyz")}
_CLAIM = re.compile(rf"{API}/worker/launches/[^/]+/claim$")
_TELLS_OF_AN_END = re.compile(rb'"ending":\s*\{')
OUTSIDE_DJANGO = {("websocket", "/live"): sockets, ("http", f"{API}/worker/messages"): longpoll.long_poll}


@limit_bodies
async def _syncs(scope: Scope, receive: Receive, send: Send) -> None:
    patience_s = intervals.last_patience_s()
    can_wait = patience_s and not _TELLS_OF_AN_END.search((await receive())["body"])
    with backlog.noted(header(scope, "authorization").removeprefix("Bearer "), header(scope, MACHINE_HEADER)):
        async with _precedence.report(patience_s) if can_wait else nullcontext():
            await _answer_sync(scope, receive, send)


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await _lifespan(receive, send)
    elif own := OUTSIDE_DJANGO.get((scope["type"], scope["path"])):
        await own(scope, receive, send)
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    elif scope["path"] == f"{API}/worker/sync":
        await _syncs(scope, receive, send)
    elif _CLAIM.match(scope["path"]):
        await _claims(scope, receive, send)
    elif scope["path"] in ("/healthz", "/readyz"):
        await _checks[scope["path"]](scope, receive, send)
    elif scope["path"].startswith(f"{API}/worker/"):
        await _transfers(scope, receive, send)
    elif not await relay.passed_on(scope, send):
        with _precedence.call() if scope["path"].startswith(API) else nullcontext():
            await _people(scope, receive, send)


async def _lifespan(receive: Receive, send: Send) -> None:
    await receive()
    longpoll.open_on(asyncio.get_running_loop())
    broadcasting = asyncio.create_task(notify.broadcast(intervals.last_page_pause_s))
    background.start_for_requests()
    background.tune_interpreter()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    broadcasting.cancel()
    await send({"type": "lifespan.shutdown.complete"})
