"""Marking a node as changed, so that every server process reads it again.

Whatever changes a node's settings, cards or launches calls `touch`. A reading shows by its time.
"""

import secrets

from fleet import locking, news, rows
from fleet.inventory.models import Node


def touch(*node_ids: int, plan: bool = False) -> None:
    locking.before_commit(_revise, *node_ids)
    news.changed("nodes", *(f"node.{pk}" for pk in node_ids), plan=plan)


def touch_all() -> None:
    touch(*rows.column(Node, "pk"), plan=True)


def touched() -> set[int]:
    """So far in this transaction."""
    return locking.given_for(_revise)


def _revise(node_ids: set[int]) -> None:
    # Random, as a counter would repeat itself after a rollback or a restore.
    rows.update(Node, {"pk": node_ids}, revision=secrets.randbits(62))
