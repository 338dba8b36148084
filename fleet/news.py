"""Telling the planner and the open pages that something changed, once it is committed."""

import asyncio
import logging
import threading

from channels.layers import get_channel_layer
from django.db import transaction

log = logging.getLogger(__name__)
GROUP = "dashboard"
BROADCAST_EVERY_S = 0.2

replan = threading.Event()
reforecast = threading.Event()
_topics: set[str] = set()


def changed(*topics: str, plan: bool = False) -> None:
    """Topics are `nodes`, `jobs`, `adapters`, `node.<id>` and `job.<id>`. Pages fetch what they show."""

    def announce() -> None:
        _topics.update(topics)
        if plan:
            replan.set()
            reforecast.set()

    transaction.on_commit(announce)


async def broadcast() -> None:
    """Runs on the server's event loop, the only thread that may use the in-memory channel layer."""
    failing = False
    while True:
        await asyncio.sleep(BROADCAST_EVERY_S)
        topics = [_topics.pop() for _ in range(len(_topics))]
        if not topics:
            continue
        try:
            await get_channel_layer().group_send(GROUP, {"type": "changed", "topics": topics})
            failing = False
        except Exception as error:
            if not failing:
                log.warning("Live updates are paused: %s", error)
            failing = True
