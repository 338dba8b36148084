"""Having a worker dial back, and joining its connection to the request that waits for it.

A ticket names the process that waits. If the worker reaches another, that one passes the connection on.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Iterator

from channels.db import database_sync_to_async
from django.conf import settings
from django.core import signing
from websockets.asyncio.client import connect
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import WebSocketException

from fleet.core.body_limits import Receive, Scope, Send, header
from fleet.core.errors import Refusal
from fleet.inventory import enrolment
from fleet.messaging import publisher
from fleet.tunnel.asgi_link import AsgiLink, refuse
from gpufleet import wire
from gpufleet.tunnel.messages import TICKET_HEADER, Request
from gpufleet.tunnel.stream import Link, SocketLink, Stream, TunnelError, relay

log = logging.getLogger(__name__)
# A message to a worker may be lost, so the ticket is sent again after each of these waits.
WAITS_S = (1, 2, 4, 8)
MOST_PER_PERSON = 1024
_signer = signing.Signer(salt="tunnel")
_waiting: dict[str, asyncio.Future[Link]] = {}
_peer_listener: asyncio.Future[Server] | None = None
_open = Counter[int]()


@contextlib.contextmanager
def counted(user_id: int) -> Iterator[None]:
    """Count one of a person's connections to this process, or refuse it if they have too many."""
    if _open[user_id] >= MOST_PER_PERSON:
        raise TunnelError(f"You have {MOST_PER_PERSON} connections into jobs. Close some.", 429)
    _open[user_id] += 1
    try:
        yield
    finally:
        _open[user_id] -= 1


async def dial(node_id: int, request: Request) -> Link:
    """Return a new connection to the node's worker, over which the request has been sent."""
    key = secrets.token_hex(16)
    ticket = _signer.sign_object([key, node_id, await _own_address()])
    arrival: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
    _waiting[key] = arrival
    try:
        for wait_s in WAITS_S:
            publisher.ask_to_dial(node_id, ticket)
            if (await asyncio.wait([arrival], timeout=wait_s))[0]:
                await arrival.result().send(request.model_dump_json(exclude_defaults=True))
                return arrival.result()
    except BaseException:
        if arrival.done():
            await arrival.result().close()
        raise
    finally:
        _waiting.pop(key, None)
    advice = "If it stays so, an admin can check that it reaches the broker, and the server's WebSockets."
    raise TunnelError(f"The job's worker did not answer within {sum(WAITS_S)} s. {advice}", 503)


async def open_stream(node_id: int, request: Request) -> tuple[Stream, int]:
    """Open a tunnel whose near end is this server. Return it, with the size of what is to come if known."""
    try:
        stream = Stream(await dial(node_id, request))
    except ConnectionError:
        raise TunnelError("The connection to the job's worker was lost. Try again.", 503) from None
    return stream, (await stream.opened()).size


async def _own_address() -> str:
    """Return where other processes reach this one. Under `gpufleet up` there are none."""
    global _peer_listener
    if not settings.REDIS_URL:
        return ""
    _peer_listener = _peer_listener or asyncio.ensure_future(
        serve(_take_from_peer, settings.PEER_ADDRESS, 0, compression=None, backlog=2048)
    )
    try:
        host, port = next(iter((await asyncio.shield(_peer_listener)).sockets)).getsockname()[:2]
    except OSError as error:
        raise TunnelError(f"The server can't listen on its GPUFLEET_PEER_ADDRESS: {error}.", 503) from None
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _take_from_peer(connection: ServerConnection) -> None:
    assert connection.request
    if arrival := _waiting.pop(connection.request.path.removeprefix("/"), None):
        arrival.set_result(SocketLink(connection))
        await connection.wait_closed()


async def take_dial(scope: Scope, receive: Receive, send: Send) -> None:
    """Take a worker's connection. Its ticket works once, and only for the node that it was sent to."""
    secret, machine = (
        header(scope, "authorization").removeprefix("Bearer "),
        header(scope, wire.MACHINE_HEADER),
    )
    try:
        node = await database_sync_to_async(enrolment.node_of)(secret)
        enrolment.check_machine(node, machine)
    except Refusal as refusal:
        return await refuse(scope, send, refusal.status, str(refusal))
    worker = await AsgiLink.accept(receive, send)
    try:
        key, node_id, address = _signer.unsign_object(header(scope, TICKET_HEADER))
    except signing.BadSignature:
        key, node_id, address = "", None, ""
    if node_id == node.pk and (arrival := _waiting.pop(key, None)):
        arrival.set_result(worker)
        await worker.closed.wait()
    elif node_id == node.pk and address:
        await _pass_on(worker, address, key)
    return await worker.close()


async def _pass_on(worker: Link, address: str, key: str) -> None:
    try:
        async with connect(f"ws://{address}/{key}", compression=None, proxy=None) as peer:
            await relay(worker, SocketLink(peer))
    except (OSError, WebSocketException) as error:
        log.warning("Can't reach the server process at %s (%s). Check GPUFLEET_PEER_ADDRESS.", address, error)
