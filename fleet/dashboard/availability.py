"""What each card is to the person who looks at the fleet page: free, theirs, taken or closed to them."""

from collections import defaultdict
from datetime import datetime, timedelta
from enum import Enum
from typing import NamedTuple

from django.db.models import prefetch_related_objects
from django.utils import dateformat, timezone

from fleet.accounts.models import User
from fleet.cluster import alerts, lending
from fleet.cluster.node_state import CardView, NodeView, once_per_view
from fleet.dashboard.form_errors import with_local_times
from fleet.jobs.models import Job
from gpufleet.states import JobState, NodeState
from gpufleet.units import show_size

# Less than this left on a card is no use to a job.
USEFUL_MB = 1024
BOOKINGS_SHOWN_FOR = timedelta(days=1)
# Few jobs would end in time, so a card no longer counts as free this long before its booking.
BOOKED_SOON = timedelta(hours=1)


class Mark(Enum):
    """A card's state, as a sign and in words, so that its colour is not the only signal."""

    FREE = "○", "Free"
    BOOKED = "◷", "Free until a booking"
    SHARED = "◐", "Has room"
    TAKEN = "●", "Taken"
    MINE = "★", "Yours"
    IDLE = "z", "Taken, idle"
    FOREIGN = "▲", "Outside gpufleet"
    CLOSED = "\N{EN DASH}", "Not available to you"
    BROKEN = "✕", "Faulty"

    def __init__(self, sign: str, words: str) -> None:
        self.sign, self.words, self.css = sign, words, f"is-{self.name.lower()}"


class Room(NamedTuple):
    """Counts for one node, which add up to the fleet's."""

    cards: int = 0
    simulated: int = 0
    online: int = 0
    free_cards: int = 0
    free_mb: int = 0
    closed_cards: int = 0
    """Unused, but kept from the reader's jobs for now."""


class Access(NamedTuple):
    """What sets one reader's view of a node apart from another's."""

    closed: str
    """Why the node would start no job of theirs now. Empty if it would."""
    notes: tuple[tuple[int, str], ...]
    """By card, its next booking or its owner's use of it."""
    kept: frozenset[int]
    """The cards that are about to be handed to a booking, or that their owner is using."""
    mine: int | None
    """The reader's id, if the node is theirs or runs a job of theirs."""

    def is_open(self, card: CardView) -> bool:
        return not self.closed and card.gpu.index not in self.kept


class Reader:
    """The fleet as it is to one person now. It takes a fixed number of queries."""

    def __init__(self, user: User, views: list[NodeView]) -> None:
        self._user, self._now = user, timezone.now()
        self._access: dict[int, Access] = {}
        self._bookings = _next_bookings(self._now + BOOKINGS_SHOWN_FOR)
        prefetch_related_objects([view.node for view in views if view.node.owner_id], "owner")

    def access(self, view: NodeView) -> Access:
        if view.node.pk not in self._access:
            self._access[view.node.pk] = self._access_to(view)
        return self._access[view.node.pk]

    def room(self, view: NodeView) -> Room:
        room, access = _room(view), self.access(view)
        if not (access.closed or access.kept):
            return room
        mine = _room_on(view, [card for card in view.cards if access.is_open(card)])
        return mine._replace(closed_cards=room.free_cards - mine.free_cards)

    def _access_to(self, view: NodeView) -> Access:
        user, notes, kept = self._user, {}, set()
        for index, (start_at, owner) in self._bookings.get(view.node.name, {}).items():
            notes[index] = (
                f"booked from {dateformat.format(timezone.localtime(start_at), 'D H:i')} by {owner}"
            )
            kept |= {index} if start_at < self._now + BOOKED_SOON else set()
        closed = self._why_closed(view)
        for card in view.cards if view.node.owner_id and not closed else ():
            if why := lending.why_kept(view, user.username, self._now.timestamp(), card.gpu.index):
                notes[card.gpu.index] = why
                kept.add(card.gpu.index)
        is_mine = view.node.owner_id == user.pk or user.pk in _job_owners(view)
        return Access(closed, tuple(notes.items()), frozenset(kept), user.pk if is_mine else None)

    def _why_closed(self, view: NodeView) -> str:
        user = self._user
        if not (user.is_superuser or view.open_to is None or user.username in view.open_to):
            return "takes only admins' jobs" + " and those of some people" * bool(view.open_to)
        if why := lending.why_kept(view, user.username, self._now.timestamp()):
            return with_local_times(why)
        return "" if view.has_slot else "has no free job slot"


def _next_bookings(until: datetime) -> dict[str, dict[int, tuple[datetime, str]]]:
    """Return, by node and card, the start and the maker of its first booking before `until`."""
    found: dict[str, dict[int, tuple[datetime, str]]] = defaultdict(dict)
    waiting = Job.bookings().filter(state=JobState.QUEUED)
    for start_at, owner, booking in waiting.values_list("spec__start_at", "owner__username", "booking"):
        booked = (datetime.fromisoformat(start_at), owner)
        for node, cards, *_ in (booked[0] < until and booking.get("place")) or ():
            for index, *_ in cards:
                found[node][index] = min(booked, found[node].get(index, booked))
    return found


def mark_of(view: NodeView, card: CardView, access: Access) -> Mark:
    if card.problem:
        return Mark.BROKEN
    if any(one.launch.job.owner_id == access.mine for one in card.reservations):
        return Mark.MINE
    is_open = _is_serving(view, card) and access.is_open(card)
    if card.idle_s:
        return Mark.IDLE
    if card.reservations:
        return Mark.SHARED if is_open and (card.free_mb or 0) >= USEFUL_MB else Mark.TAKEN
    if view.node.online and _is_used_outside(card):
        return Mark.FOREIGN
    if not is_open:
        return Mark.CLOSED
    return Mark.BOOKED if card.gpu.index in dict(access.notes) else Mark.FREE


def in_words(card: CardView, mark: Mark, access: Access) -> str:
    """Describe a card on one line, for its tooltip."""
    parts = [
        card.unavailable or mark.words.lower(),
        *(f"#{one.launch.job.pk} of {one.launch.job.owner}" for one in card.reservations),
        card.holder if mark is Mark.FOREIGN else "",
        f"{show_size(card.free_mb)} free" if mark in (Mark.FREE, Mark.SHARED, Mark.BOOKED) else "",
        dict(access.notes).get(card.gpu.index, ""),
    ]
    return f"Card {card.gpu.index}, {card.gpu.type}: {'; '.join(filter(None, parts))}"


def _is_serving(view: NodeView, card: CardView) -> bool:
    return view.state == NodeState.ONLINE and not card.unavailable


def _is_used_outside(card: CardView) -> bool:
    return (card.foreign_mb or 0) > alerts.FOREIGN_FROM_MB


@once_per_view
def _job_owners(view: NodeView) -> set[int]:
    return {launch.job.owner_id for launch in view.launches}


@once_per_view
def _room(view: NodeView) -> Room:
    return _room_on(view, view.cards)


def _room_on(view: NodeView, open_cards: list[CardView]) -> Room:
    serving = [card for card in open_cards if _is_serving(view, card)]
    return Room(
        cards=len(view.cards),
        simulated=sum(card.gpu.simulated for card in view.cards),
        online=view.node.online,
        free_cards=sum(not card.reservations and not _is_used_outside(card) for card in serving),
        free_mb=sum(card.free_mb or 0 for card in serving),
    )
