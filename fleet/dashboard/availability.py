"""What each card is to the person who looks at the fleet page: free, theirs, taken or closed to them."""

from enum import Enum
from typing import NamedTuple

from fleet.accounts.models import User
from fleet.cluster import alerts
from fleet.cluster.node_state import CardView, NodeView, once_per_view
from gpufleet.states import NodeState
from gpufleet.units import show_size

# Less than this left on a card is no use to a job.
USEFUL_MB = 1024


class Mark(Enum):
    """A card's state, as a sign and in words, so that its colour is not the only signal."""

    FREE = "○", "Free"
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
    """Unused, but on a node that takes no job of the reader's now."""


def why_closed(view: NodeView, user: User) -> str:
    """Say why a node in service would start no job of this person's now. Empty if it would."""
    if not (user.is_superuser or view.open_to is None or user.username in view.open_to):
        return "takes only admins' jobs" + " and those of some people" * bool(view.open_to)
    return "" if view.has_slot else "has no free job slot"


def room_for(view: NodeView, user: User) -> Room:
    room = _room(view)
    return (
        room._replace(free_cards=0, free_mb=0, closed_cards=room.free_cards)
        if why_closed(view, user)
        else room
    )


def is_of(view: NodeView, user: User) -> bool:
    """Tell whether the node is this person's own, or runs a job of theirs."""
    return view.node.owner_id == user.pk or user.pk in _job_owners(view)


def mark_of(view: NodeView, card: CardView, user: User) -> Mark:
    if card.problem:
        return Mark.BROKEN
    if any(one.launch.job.owner_id == user.pk for one in card.reservations):
        return Mark.MINE
    is_open = _is_serving(view, card) and not why_closed(view, user)
    if card.idle_s:
        return Mark.IDLE
    if card.reservations:
        return Mark.SHARED if is_open and (card.free_mb or 0) >= USEFUL_MB else Mark.TAKEN
    if view.node.online and _is_used_outside(card):
        return Mark.FOREIGN
    return Mark.FREE if is_open else Mark.CLOSED


def in_words(card: CardView, mark: Mark) -> str:
    """Describe a card on one line, for its tooltip."""
    parts = [
        card.unavailable or mark.words.lower(),
        *(f"#{one.launch.job.pk} of {one.launch.job.owner}" for one in card.reservations),
        card.holder if mark is Mark.FOREIGN else "",
        f"{show_size(card.free_mb)} free" if mark in (Mark.FREE, Mark.SHARED) else "",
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
    serving = [card for card in view.cards if _is_serving(view, card)]
    return Room(
        cards=len(view.cards),
        simulated=sum(card.gpu.simulated for card in view.cards),
        online=view.node.online,
        free_cards=sum(not card.reservations and not _is_used_outside(card) for card in serving),
        free_mb=sum(card.free_mb or 0 for card in serving),
    )
