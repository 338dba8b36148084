"""Cards' readings that wait to be booked as energy. A heartbeat only leaves one here, in memory."""

import threading
from datetime import datetime
from typing import Any, NamedTuple

from fleet.inventory.models import Node


class Span(NamedTuple):
    """The time from one reading of a node to its next."""

    node_id: int
    start_s: float
    end_s: float
    cards: list[dict[str, Any]]
    """As the first of the two had them, in the form of `Node.reading`."""


_lock = threading.Lock()
# By node and start, so that a sync which is taken a second time counts once.
_waiting: dict[tuple[int, float], Span] = {}


def add(node: Node, now: datetime) -> None:
    """Note that the node's stored reading is replaced by a new one."""
    if node.last_seen_at and node.last_seen_at < now and (cards := node.reading.get("cards")):
        put([Span(node.pk, node.last_seen_at.timestamp(), now.timestamp(), cards)])


def put(spans: list[Span]) -> None:
    with _lock:
        _waiting.update({(span.node_id, span.start_s): span for span in spans})


def take() -> list[Span]:
    with _lock:
        spans = list(_waiting.values())
        _waiting.clear()
    return spans
