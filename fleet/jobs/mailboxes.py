"""The embedded broker: a mailbox for each node, which its worker long-polls with its own credential.

Mailboxes live in memory and are touched only on the server's event loop.
"""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs

from channels.db import database_sync_to_async
from kombu.transport import virtual

from fleet.inventory import enrolment
from fleet.web.bodies import Receive, Scope, Send, answer_json, header
from fleet.web.errors import Refusal
from gpufleet import wire


@dataclass
class _Mailbox:
    messages: deque[object] = field(default_factory=lambda: deque(maxlen=1000))
    poll: asyncio.Event | None = None
    """The newest poll. An older one may belong to a connection that died unnoticed."""


_mailboxes: dict[str, _Mailbox] = defaultdict(_Mailbox)
_loop: asyncio.AbstractEventLoop | None = None


def open_on(loop: asyncio.AbstractEventLoop) -> None:
    global _loop
    _loop = loop


def release_polls() -> None:
    """Answer every waiting poll, so that the server can shut down."""
    for mailbox in _mailboxes.values():
        if mailbox.poll:
            mailbox.poll.set()


def _deliver(queue: str, message: object) -> None:
    mailbox = _mailboxes[queue]
    mailbox.messages.append(message)
    if mailbox.poll:
        mailbox.poll.set()


def _queue_of(scope: Scope) -> str:
    node = enrolment.node_of(header(scope, "authorization").removeprefix("Bearer "))
    enrolment.check_machine(node, header(scope, wire.MACHINE_HEADER))
    return wire.queue_name(node.pk)


async def long_poll(scope: Scope, receive: Receive, send: Send) -> None:
    try:
        mailbox = _mailboxes[await database_sync_to_async(_queue_of)(scope)]
    except Refusal as refusal:
        return await answer_json(send, refusal.status, {"detail": str(refusal)})
    poll = mailbox.poll = asyncio.Event()
    if not mailbox.messages and parse_qs(scope["query_string"]).get(b"wait") != [b"0"]:
        hung_up, woken = asyncio.create_task(_hang_up(receive)), asyncio.create_task(poll.wait())
        done, waiting = await asyncio.wait(
            [hung_up, woken], timeout=wire.POLL_S, return_when=asyncio.FIRST_COMPLETED
        )
        for task in waiting:
            task.cancel()
        if hung_up in done or mailbox.poll is not poll:
            return await answer_json(send, 200, [])
    return await answer_json(send, 200, [mailbox.messages.popleft() for _ in range(len(mailbox.messages))])


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Channel(virtual.Channel):
    def _put(self, queue: str, message: object, **_: Any) -> None:
        # With no loop this is a management command, and the node learns of the change at its next sync.
        if _loop and not _loop.is_closed():
            _loop.call_soon_threadsafe(_deliver, queue, message)


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "gpufleet"
