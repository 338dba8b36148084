"""Borrowed workstations, for the scheduler: when each is lent, and which cards its owner is using."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import scheduler
from fleet.cluster.node_state import CardView, NodeView, once_per_view
from fleet.inventory.models import Node
from gpufleet.hours import Hours

WORKED_OUT_FOR = timedelta(days=62)
_DAY_S = 86400
_DESKTOP_MB = scheduler.Settings().desktop_mb
# It serves our own jobs that share a card, but is the child of none of them.
_MPS_SERVER = "nvidia-cuda-mps-server"
Periods = tuple[tuple[float, float], ...]


def is_borrowed(node: Node) -> bool:
    return bool(node.owner_id or node.hours)


def loans_of(fleet: Iterable[NodeView], now_s: float) -> tuple[scheduler.Loan, ...]:
    return tuple(loan_of(view, now_s) for view in fleet if is_borrowed(view.node))


def loan_of(view: NodeView, now_s: float) -> scheduler.Loan:
    node, owner = view.node, owner_of(view)
    hours = _periods(node.hours, node.zone, int(now_s // _DAY_S))
    terms = f"lent only in the hours {node.hours} ({node.zone})"
    if node.reclaimed_until and (back_s := node.reclaimed_until.timestamp()) > now_s:
        hours = tuple((max(start_s, back_s), end_s) for start_s, end_s in hours if end_s > back_s)
        back = node.reclaimed_until.astimezone(ZoneInfo(node.zone)).isoformat(" ", "minutes")
        terms = f"taken back{f' for {owner}' * bool(owner)} until {back}"
    claimed = tuple(
        (card.gpu.index, until.timestamp())
        for card in view.cards
        if owner and (until := card.gpu.owner_until) and until.timestamp() > now_s
    )
    return scheduler.Loan(node.name, owner, hours, claimed, terms)


def why_kept(view: NodeView, user: str, now_s: float, card: int | None = None) -> str:
    """Say why a borrowed node, or one card of it, is not for this person to use now; or return ""."""
    if not is_borrowed(view.node) or (loan := loan_of(view, now_s)).owner == user:
        return ""
    if not any(start_s <= now_s < end_s for start_s, end_s in loan.hours):
        return loan.terms
    return f"in use by its owner, {loan.owner}" if card in dict(loan.claimed) else ""


@once_per_view
def owner_of(view: NodeView) -> str:
    return view.node.owner.username if view.node.owner else ""


@lru_cache(maxsize=1024)
def _periods(text: str, zone: str, day: int) -> Periods:
    """Return the lending hours as Unix times, from the start of a day on."""
    if not text or (hours := Hours.parse(text)).always:
        return ((-math.inf, math.inf),)
    since = datetime.fromtimestamp(day * _DAY_S, UTC)
    found = hours.between(since, since + WORKED_OUT_FOR, ZoneInfo(zone))
    return tuple((start.timestamp(), end.timestamp()) for start, end in found)


def is_used_by_hand(card: CardView, owner: str) -> bool:
    """Tell whether work from outside gpufleet, which is taken to be the owner's, is on a card.

    That is any program that computes on it, or more memory than a desktop holds. On a card that someone has a
    hold on, only the owner's login name tells the two apart.
    """
    others = [one for one in card.processes if one.pid and not one.launch and _MPS_SERVER not in one.command]
    if card.holds:
        others = [one for one in others if one.user == owner]
    held_mb = sum(process.vram_mb or 0 for process in others)
    if not (card.attributed or card.gpu.unified):
        held_mb = max(held_mb, card.foreign_mb or 0)
    return held_mb > _DESKTOP_MB or any(process.computes for process in others)
