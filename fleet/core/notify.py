"""Telling the planner and the open pages that something changed, once it is committed."""

import asyncio
import logging
import threading
from collections.abc import Callable

from channels.layers import get_channel_layer
from django.db import connection, transaction

from fleet.core.locking import before_commit

log = logging.getLogger(__name__)
GROUP = "dashboard"
BROADCAST_EVERY_S = 0.2
# With PostgreSQL the planner may be in another process, which listens here.
PLANNER_CHANNEL = "gpufleet_plan"

replan = threading.Event()
reforecast = threading.Event()
_topics: set[str] = set()


def changed(*topics: str, plan: bool = False) -> None:
    """Tell the pages that show `nodes`, `jobs`, `adapters`, `node.<id>` or `job.<id>`, and the planner."""
    before_commit(_tell_pages, *topics)
    if plan:
        before_commit(_tell_planner)


def _tell_pages(topics: set[str]) -> None:
    transaction.on_commit(lambda: _topics.update(topics))


def _tell_planner(_: object) -> None:
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"NOTIFY {PLANNER_CHANNEL}")
    else:
        transaction.on_commit(replan.set)
        transaction.on_commit(reforecast.set)


async def broadcast(page_pause_s: Callable[[], float]) -> None:
    """Send changed topics to open pages, for ever. Only the event loop may use the in-memory layer."""
    failing = False
    while True:
        await asyncio.sleep(max(BROADCAST_EVERY_S, page_pause_s() / 3))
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
