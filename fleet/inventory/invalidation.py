"""Marking a node as changed, so that every server process reads it again.

Whatever changes a node's settings, cards or launches calls `touch`. A reading shows by its time.
"""

import secrets
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from fleet.core import locking, notify, sql
from fleet.inventory.models import Node

T = TypeVar("T")


def touch(*node_ids: int, plan: bool = False) -> None:
    locking.before_commit(_revise, *node_ids)
    notify.changed("nodes", *(f"node.{pk}" for pk in node_ids), plan=plan)


def touch_all() -> None:
    touch(*sql.column(Node, "pk"), plan=True)


def touched() -> set[int]:
    """Return the nodes that this transaction has touched so far."""
    return locking.given_for(_revise)


def once_per_revision(read: Callable[[Node], T]) -> Callable[[Node], T]:
    """Cache `read` until its node changes, except under the lock. Callers must not change the result."""
    kept: dict[int, tuple[int, T]] = {}

    @wraps(read)
    def cached(node: Node) -> T:
        if locking.is_held() or not node.revision:
            return read(node)
        found = kept.get(node.pk)
        if found is None or found[0] != node.revision:
            found = kept[node.pk] = node.revision, read(node)
        return found[1]

    return cached


def _revise(node_ids: set[int]) -> None:
    # Random, as a counter would repeat itself after a rollback or a restore.
    sql.update(Node, {"pk": node_ids}, revision=secrets.randbits(62))
