"""A mailbox for each node, which its worker long-polls with its own credential.

Without Redis this is the broker: mailboxes live in memory, and are touched only on the server's event loop.
With Redis, it passes a node's queue on to a worker that has no login there.
"""

import asyncio
import json
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import parse_qs

from channels.db import database_sync_to_async
from django.conf import settings
from django.db import DatabaseError
from kombu.transport import virtual
from redis import RedisError
from redis.asyncio import Redis

from fleet.core.body_limits import Receive, Scope, Send, answer_json, header, until_gone
from fleet.core.errors import Refusal
from fleet.inventory import enrolment
from gpufleet import wire


@dataclass
class _Mailbox:
    messages: deque[object] = field(default_factory=lambda: deque(maxlen=1000))
    poll: asyncio.Event | None = None
    """The newest poll. An older one may belong to a connection that died unnoticed."""


_mailboxes: dict[str, _Mailbox] = defaultdict(_Mailbox)
_loop: asyncio.AbstractEventLoop | None = None
_closing = asyncio.Event()


def open_on(loop: asyncio.AbstractEventLoop) -> None:
    global _loop
    _loop = loop


def release_polls() -> None:
    """Answer every waiting poll, so that the server can shut down."""
    _closing.set()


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
    """Answer a worker's poll with its node's messages, as soon as there are any."""
    try:
        queue = await database_sync_to_async(_queue_of)(scope)
        if parse_qs(scope["query_string"]).get(b"wait") == [b"0"]:
            return await answer_json(send, 200, [])
        taking = asyncio.create_task(_take_from_redis(queue) if settings.REDIS_URL else _take(queue))
        others = [asyncio.create_task(until_gone(receive)), asyncio.create_task(_closing.wait())]
        done, waiting = await asyncio.wait(
            [taking, *others], timeout=wire.POLL_S, return_when=asyncio.FIRST_COMPLETED
        )
        for task in waiting:
            task.cancel()
        await answer_json(send, 200, taking.result() if taking in done else [])
    except Refusal as refusal:
        await answer_json(send, refusal.status, {"detail": str(refusal)})
    except (DatabaseError, RedisError):
        await answer_json(send, 503, {"detail": "The server can't reach its database or broker."})


async def _take(queue: str) -> list[object]:
    mailbox = _mailboxes[queue]
    poll = mailbox.poll = asyncio.Event()
    if not mailbox.messages:
        await poll.wait()
    return [mailbox.messages.popleft() for _ in range(len(mailbox.messages))]


async def _take_from_redis(queue: str) -> list[object]:
    _, message = await _redis().brpop([queue])
    return [json.loads(message)]


@cache
def _redis() -> Any:
    return Redis.from_url(
        settings.REDIS_URL, socket_timeout=wire.POLL_S + 5, socket_connect_timeout=5, max_connections=10_000
    )


class Channel(virtual.Channel):
    def _put(self, queue: str, message: object, **_: Any) -> None:
        # With no loop this is a management command, and the node learns of the change at its next sync.
        if _loop and not _loop.is_closed():
            _loop.call_soon_threadsafe(_deliver, queue, message)


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "gpufleet"
