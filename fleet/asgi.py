"""Pages, API, WebSockets and the workers' routes, as one ASGI application. `fleet.server` serves it."""

import asyncio
import os
import re
from functools import partial
from typing import Any

from django.core.wsgi import get_wsgi_application

from fleet.core.body_limits import STREAMED, App, Receive, Scope, Send, limit_bodies
from fleet.server import forwarding, thread_pools
from gpufleet.connection import API
from gpufleet.tunnel.messages import DIAL_PATH

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleet.settings")
_django: Any = get_wsgi_application()

# These need Django's apps to be loaded.
from fleet.dashboard.consumers import sockets  # noqa: E402
from fleet.messaging import longpoll  # noqa: E402
from fleet.server import background  # noqa: E402
from fleet.services import gateway  # noqa: E402
from fleet.tunnel import meeting, sessions  # noqa: E402

_threads = partial(thread_pools.pool, _django)
# Each class of request has a pool, so that no flood of one kind makes a node look offline, and the
# process still shows as alive while the database keeps the others waiting.
FORWARDED: dict[str, App] = {"heartbeats": _threads(4), "overviews": _threads(3), "previews": _threads(2)}
_ROUTES = [
    (re.compile(pattern), limit_bodies(app))
    for pattern, app in {
        rf"POST {API}/worker/(sync|launches/[^/]+/claim)$": forwarding.to(
            "heartbeats", FORWARDED["heartbeats"]
        ),
        rf"(PUT|POST) ({STREAMED.pattern})": thread_pools.upload_pool(_django),
        rf"\w+ {API}/worker/": _threads(10),
        rf"GET (/|/jobs|/timeline|({API})?/metrics|{API}/nodes)$": forwarding.to(
            "overviews", FORWARDED["overviews"]
        ),
        rf"POST ({API}/jobs|/submit)/preview$": forwarding.to("previews", FORWARDED["previews"]),
        r"\w+ /healthz$": _threads(1),
        r"\w+ /readyz$": _threads(1),
        "": _threads(24),
    }.items()
]
OUTSIDE_DJANGO: dict[tuple[str, str], App] = {
    ("websocket", "/live"): sockets,
    ("websocket", f"{API}/jobs/*/tunnel"): sessions.open_session,
    ("websocket", API + DIAL_PATH): meeting.take_dial,
    ("http", f"{API}/worker/messages"): longpoll.long_poll,
}
_JOB_ID = re.compile(r"(?<=/jobs/)[0-9]{1,18}(?=/)")


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await _lifespan(receive, send)
    elif port := gateway.port_of(scope):
        await gateway.answer(port, scope, receive, send)
    elif own := OUTSIDE_DJANGO.get((scope["type"], _JOB_ID.sub("*", scope["path"]))):
        job_id = _JOB_ID.search(scope["path"])
        await own(scope | {"job_id": int(job_id[0]) if job_id else 0}, receive, send)
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:
        request = f"{scope['method']} {scope['path']}"
        app = next(app for pattern, app in _ROUTES if pattern.match(request))
        await thread_pools.with_streams(app, scope, receive, send)


async def _lifespan(receive: Receive, send: Send) -> None:
    await receive()
    longpoll.open_on(asyncio.get_running_loop())
    working = asyncio.create_task(background.run_in_every_process())
    await send({"type": "lifespan.startup.complete"})
    await receive()
    working.cancel()
    await send({"type": "lifespan.shutdown.complete"})
