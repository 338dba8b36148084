"""The gateway: requests and WebSockets to a service's address go through a tunnel to its job."""

import asyncio
import contextlib
import html
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlencode

from channels.db import database_sync_to_async
from django.conf import settings
from django.db import InterfaceError, OperationalError
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException

from fleet.accounts.models import User
from fleet.core import sql
from fleet.core.body_limits import Receive, Scope, Send, header, until_gone
from fleet.jobs.models import Launch
from fleet.services import addresses, headers
from fleet.services.models import Address
from fleet.tunnel import access, job_http, meeting
from fleet.tunnel.asgi_link import AsgiLink, refuse
from fleet.tunnel.sessions import DATABASE_AWAY
from gpufleet.tunnel.stream import SocketLink, TunnelError, first_of, relay
from gpufleet.units import MIB

MAX_MESSAGE_BYTES = 64 * MIB
_PAGE = (
    '<!doctype html><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    "<title>gpufleet</title>"
    '<p style="font: 1rem system-ui; margin: 3rem">{} <a href="{}">Go to gpufleet.</a></p>'
)


def port_of(scope: Scope) -> int | None:
    """Return the port that the request was sent to, if that is one of the services'."""
    port = header(scope, "host").rpartition(":")[2]
    return (
        int(port)
        if port.isascii() and port.isdigit() and len(port) < 6 and int(port) in settings.SERVICE_PORTS
        else None
    )


async def answer(port: int, scope: Scope, receive: Receive, send: Send) -> None:
    has_begun, job_ids = False, list[int]()

    async def sending(message: dict[str, Any]) -> None:
        nonlocal has_begun
        has_begun = True
        await send(message)

    try:
        grant, launch, user = await database_sync_to_async(_admit)(port, scope, job_ids)
        passing_on = _pass_request if scope["type"] == "http" else _pass_socket
        with meeting.counted(user.pk):
            await access.while_granted(grant, passing_on(launch, user, scope, receive, sending))
    except (TunnelError, OperationalError, InterfaceError) as error:
        if not has_begun:
            refusal = error if isinstance(error, TunnelError) else TunnelError(DATABASE_AWAY, 503)
            await _refuse(scope, send, refusal, job_ids)


def _admit(port: int, scope: Scope, job_ids: list[int]) -> tuple[access.Grant, Launch, User]:
    """Return what the request may reach. The job's id is added to `job_ids`, even if it is refused."""
    job_ids += sql.column(Address, "job", pk=port)
    if not job_ids:
        raise TunnelError("No job has this address.", 404)
    grant = access.Grant(access.Credential.of(scope), job_ids[0], addresses.may_use)
    job, user = grant.check()
    if header(scope, "service-worker"):
        raise TunnelError("A job can't install a service worker, which would outlive it.", 403)
    try:
        launch = access.running_launch(job)
    except TunnelError as error:
        raise TunnelError(str(error), 503 if job.active else error.status) from None
    if not addresses.is_ready(launch):
        raise TunnelError(f"Job {job.pk} is {'stopping' if launch.stop_reason else 'starting'}.", 503)
    access.record(scope, user, f"Used the address of job {job.pk}", repeats=True)
    return grant, launch, user


def _target(scope: Scope) -> bytes:
    query: bytes = scope["query_string"]
    return bytes(scope["raw_path"]) + b"?" * bool(query) + query


async def _refuse(scope: Scope, send: Send, refusal: TunnelError, job_ids: list[int]) -> None:
    """Answer a program with JSON. A browser is sent to log in, or shown a page that waits for the job."""
    if scope["type"] != "http" or "text/html" not in header(scope, "accept"):
        return await refuse(scope, send, refusal.status, str(refusal))
    page = settings.PUBLIC_URL + "".join(f"/jobs/{one}" for one in job_ids)
    status, fields = refusal.status, {"content-type": "text/html; charset=utf-8", "cache-control": "no-store"}
    if status == 401 and scope["method"] == "GET":
        status, fields["location"] = 302, f"{page}/open?{urlencode({'path': _target(scope)})}"
    elif status == 503:
        fields["refresh"] = "2"
    listed = [(name.encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": status, "headers": listed})
    body = _PAGE.format(html.escape(str(refusal).replace("`", "")), html.escape(page))
    return await send({"type": "http.response.body", "body": body.encode()})


async def _pass_request(launch: Launch, user: User, scope: Scope, receive: Receive, send: Send) -> None:
    async def body() -> AsyncIterator[bytes]:
        while (event := await receive())["type"] == "http.request":
            yield event.get("body", b"")
            if not event.get("more_body"):
                is_read.set()
                return
        raise ConnectionResetError

    async def exchange() -> None:
        async with job_http.request(launch, scope["method"], _target(scope), sent, content) as response:
            await job_http.pass_on(response, headers.from_job(response.headers, launch), send)

    async def until_it_leaves() -> None:
        await is_read.wait()
        await until_gone(receive)

    is_read, sent = asyncio.Event(), headers.to_job(scope, launch, user)
    is_chunked = bool(header(scope, "transfer-encoding"))
    sent += [(b"transfer-encoding", b"chunked")] * is_chunked
    content = body() if is_chunked or header(scope, "content-length").strip("0") else b""
    if content == b"":
        is_read.set()
    await first_of(exchange(), until_it_leaves())


async def _pass_socket(launch: Launch, user: User, scope: Scope, receive: Receive, send: Send) -> None:
    sent = [(name.decode(), value.decode("latin-1")) for name, value in headers.to_job(scope, launch, user)]
    async with job_http.as_socket(launch) as joined:
        try:
            job = await connect(
                f"ws://{header(scope, 'host')}{_target(scope).decode()}",
                sock=joined,
                additional_headers=[pair for pair in sent if pair[0] != "host"],
                subprotocols=[one for one in scope.get("subprotocols", ()) if one] or None,
                user_agent_header=None,
                compression=None,
                ping_interval=None,
                open_timeout=60,
                close_timeout=1,
                max_size=MAX_MESSAGE_BYTES,
                max_queue=1,
            )
        except (OSError, ValueError, WebSocketException) as error:
            status = error.response.status_code if isinstance(error, InvalidStatus) else 502
            raise TunnelError(f"The job took no WebSocket there: {error}.", max(status, 400)) from None
        visitor = await AsgiLink.accept(receive, send, job.subprotocol)
        try:
            await relay(visitor, SocketLink(job))
        finally:
            # 1005 and 1006 only say that there was no code, and can't be sent.
            code = 1001 if job.close_code in (None, 1005, 1006) else job.close_code
            await visitor.close(code or 1001, job.close_reason or "")
            with contextlib.suppress(OSError):
                await job.close()
