"""Why each node did not take a request, with the numbers."""

from enum import IntEnum

import numpy as np

from ..cycle import Cycle
from ..gpu_types import is_mig, nominal_mb, type_matches
from ..matching import Matcher
from ..model import NO_FILES, Card
from ..node_arrays import CPU, RAM, SLOTS, UNLIMITED, Flags, Floats
from ..results import Candidate
from .format import count, label_list, listed, missing_features, reading, size, why_lacking


class Cause(IntEnum):
    """Why a node rejects a request, from nearest miss to farthest. The farthest that applies counts."""

    FITS = 0
    RESERVED = 1
    BOOKED = 2
    RAM = 3
    CPUS = 4
    CARDS = 5
    SLOTS = 6
    OWNED = 7
    AVOIDED = 8
    DISK = 9
    CLOSED = 10
    DOWN = 11
    ABSENT = 12
    UNSUITABLE = 13
    UNWANTED = 14


_CAUSE_PHRASES = {
    Cause.FITS: "with room",
    Cause.RESERVED: "reserved for another job",
    Cause.BOOKED: "booked",
    Cause.OWNED: "kept for their owners",
    Cause.ABSENT: "without a worker",
    Cause.RAM: "short of RAM",
    Cause.CPUS: "short of CPUs",
    Cause.CARDS: "short of free cards",
    Cause.SLOTS: "at the job limit",
    Cause.AVOIDED: "avoided for now",
    Cause.DISK: "short of disk",
    Cause.CLOSED: "not open to this user",
    Cause.DOWN: "out of service",
    Cause.UNSUITABLE: "without suitable cards",
    Cause.UNWANTED: "ruled out by the job's labels, needs, pin or exclusions",
}


class Rejections:
    """Each node's `Cause` for one request. `allowed` is the room less what is reserved for others."""

    def __init__(self, matcher: Matcher, cycle: Cycle, allowed: Floats) -> None:
        self._reservations, self._lent_until_s = cycle.reservations, cycle.outlook.lent_until_s
        self._fleet = fleet = matcher.fleet
        self._room = room = cycle.cluster.capacity.room
        self._off_limits = off_limits = matcher.constraints.off_limits
        is_kept = ~matcher.fit(room).nodes if off_limits else False
        is_refused = ~matcher.fit(allowed).nodes
        self._matcher = matcher = cycle.cluster.matcher(matcher.constraints._replace(off_limits=None))
        self._cards = matcher.fitting_cards(room)
        self._card_count = self._cards.sum(axis=0)
        self.causes = np.zeros(len(fleet.nodes), dtype=np.intp)
        for cause, applies in (
            (Cause.RESERVED, is_refused),
            (Cause.BOOKED, is_kept),
            (Cause.RAM, ~matcher.fit(room).nodes),
            (Cause.CPUS, room[CPU] < matcher.cpu),
            (Cause.CARDS, self._card_count < matcher.gpus),
            (Cause.SLOTS, room[SLOTS] < 1),
            (Cause.OWNED, self._kept_for_owners(is_kept)),
            (Cause.AVOIDED, ~matcher.eligible),
            (Cause.DISK, False if matcher.request.files is NO_FILES else ~matcher.has_disk),
            (Cause.CLOSED, ~fleet.open_to(matcher.constraints.user)),
            (Cause.DOWN, ~fleet.up),
            (Cause.ABSENT, fleet.absent),
            (Cause.UNSUITABLE, matcher.suitable.sum(axis=0) < matcher.gpus),
            (Cause.UNWANTED, ~matcher.wanted),
        ):
            self.causes[applies] = cause.value

    def _kept_for_owners(self, is_kept: Flags | bool) -> Flags | bool:
        """Return the nodes that are not lent to this job, or whose owners use the cards that it lacks."""
        if not self._off_limits:
            return False
        claimed = (self._off_limits.taken[self._fleet.vacancy] >= UNLIMITED) & self._cards
        return ~self._off_limits.open | (claimed.any(axis=0) & is_kept)

    def _owner_reason(self, column: int) -> str:
        assert self._off_limits
        loan = self._off_limits.loans[column]
        if self._off_limits.open[column]:
            return f"is in use by its owner, {loan.owner}, or was a moment ago"
        if self._lent_until_s[column] == np.inf:
            return f"is borrowed from {loan.owner}, and so used only when no other node has room"
        return f"is {loan.terms}"

    def _booking_reason(self, column: int) -> str:
        assert self._off_limits
        here = [one for one in self._off_limits.bookings if column in one.columns]
        vacancy = self._fleet.vacancy
        wanted = [
            one
            for one in here
            if one.charges[vacancy][self._cards[:, column]][:, one.columns == column].any()
        ]
        booking = (wanted or here)[0].booking
        return f"has room, but it is booked {booking.period} by {booking.job.user} (booking {booking.job.id})"

    def nearest(self, most: int, *, fitting: bool) -> list[int]:
        """Return nodes from the nearest miss on, with or without those where one node's part fits."""
        free_gib = (np.maximum(self._room[self._fleet.free], 0) * self._matcher.suitable).max(axis=0) // 1024
        order = np.lexsort((-free_gib, -self._card_count, self.causes))
        skipped = 0 if fitting else int(np.count_nonzero(self.causes == 0))
        return [int(column) for column in order[skipped : skipped + most]]

    def counts_by_cause(self, without: list[int]) -> str:
        """Count the other nodes, such as "990 short of free cards, 4 out of service"."""
        counts = np.bincount(np.delete(self.causes, without)).tolist()
        return ", ".join(
            f"{nodes:,} {_CAUSE_PHRASES[Cause(cause)]}" for cause, nodes in enumerate(counts) if nodes
        )

    def candidate(self, column: int) -> Candidate:
        cause = Cause(self.causes[column])
        at = self._closest_card(column) if cause in (Cause.CARDS, Cause.UNSUITABLE) else None
        gpu = None if at is None else self._fleet.cards[column][at].index
        return Candidate(
            self._fleet.nodes[column].name, gpu, cause is Cause.FITS, None, self._reason(column, cause, at)
        )

    def sentence(self, column: int) -> str:
        """Return the node's reason as a sentence that names the node."""
        found = self.candidate(column)
        if found.reason.startswith("card "):
            return f"On {found.node}, {found.reason}."
        return f"{found.node} {found.reason}."

    def other_cards(self, column: int, besides: int | None) -> list[Candidate]:
        """Return a candidate for each of the node's cards that the request does not fit on."""
        if self.causes[column] not in (Cause.FITS, Cause.CARDS):
            return []
        name = self._fleet.nodes[column].name
        return [
            Candidate(name, card.index, False, None, self._card_reason(column, at))
            for at, card in enumerate(self._fleet.cards[column])
            if not self._cards[at, column] and card.index != besides
        ]

    def _reason(self, column: int, cause: Cause, at: int | None) -> str:
        node, request = self._fleet.nodes[column], self._matcher.request
        match cause:
            case Cause.FITS:
                return f"has room for one of its {request.nodes} nodes" if request.nodes > 1 else "has room"
            case Cause.RESERVED:
                return f"has room, but it is reserved for job {self._reservations.reserved_for[column]}"
            case Cause.BOOKED:
                return self._booking_reason(column)
            case Cause.OWNED:
                return self._owner_reason(column)
            case Cause.RAM:
                return self._ram_reason(column)
            case Cause.CPUS:
                free = count(max(self._room[CPU, column], 0) / 1000, "CPU")
                return f"has {free} free, of the {request.cpus:g} needed"
            case Cause.SLOTS:
                return f"is at its limit of {count(node.slots or 0, 'job')} at once"
            case Cause.AVOIDED:
                return "is avoided for now, after trouble with this job there"
            case Cause.DISK:
                free, needed = reading(node.disk_free_mb or 0), size(request.files.needs_mb(node))
                return f"has {free} of disk to spare, of the {needed} needed"
            case Cause.CLOSED:
                whose = " and those of " + listed(sorted(node.open_to)) if node.open_to else ""
                return (
                    f"takes only admins' jobs{whose}, because its worker runs jobs as its own user; "
                    "an admin can mark the node as trusting everyone"
                )
            case Cause.DOWN | Cause.ABSENT:
                return f"is {node.unavailable}"
            case Cause.UNWANTED if request.node not in (None, node.name):
                return f"is ruled out, as the job is pinned to {request.node}"
            case Cause.UNWANTED if node.name in request.exclude:
                return "is excluded by the job"
            case Cause.UNWANTED if lacking := missing_features(request, node.labels):
                return ": ".join(filter(None, [f"lacks {lacking}", why_lacking(request, node)]))
            case Cause.UNWANTED:
                return f"is not labelled {', '.join(label_list(request.labels))}"
        return self._cards_reason(column, at)

    def _ram_reason(self, column: int) -> str:
        fleet, matcher = self._fleet, self._matcher
        free_mb, needed_mb = self._room[RAM, column], float(matcher.request.ram_mb)
        is_live = (
            self._reservations.capacity.empty[RAM, column] < fleet.installed[RAM, column] or free_mb % 64
        )
        free = reading(free_mb) if is_live else size(free_mb)
        shared = fleet.unified[:, column] & self._cards[:, column]
        if matcher.gpus and shared.any():
            needed_mb += (
                matcher.gpus * np.minimum(matcher.share_mb[:, column], fleet.usable[:, column])[shared].min()
            )
            return f"has {free} of unified memory free, of the {size(needed_mb)} needed for RAM and VRAM"
        return f"has {free} of RAM free, of the {size(needed_mb)} needed" if needed_mb else "has no RAM left"

    def _cards_reason(self, column: int, at: int | None) -> str:
        gpus, cards = self._matcher.gpus, self._fleet.cards[column]
        if at is None or len(cards) < gpus:
            return f"has {count(len(cards), 'card')}, of the {gpus} needed" if cards else "has no cards"
        reason = self._card_reason(column, at)
        if with_room := int(self._card_count[column]):
            return f"has room on {count(with_room, 'card')}, of the {gpus} needed; {reason}"
        return f"has room on none of its {len(cards)} cards; {reason}" if len(cards) > 1 else reason

    def _closest_card(self, column: int) -> int | None:
        """Return the failing card with the most whole GiB free, which live readings seldom change."""
        failing = [
            at for at, fits in enumerate(self._cards[: len(self._fleet.cards[column]), column]) if not fits
        ]
        suitable, free_mb = self._matcher.suitable[:, column], self._room[self._fleet.free, column]
        return max(failing, key=lambda at: (suitable[at], free_mb[at] // 1024), default=None)

    def _card_reason(self, column: int, at: int) -> str:
        fleet, matcher = self._fleet, self._matcher
        card = fleet.cards[column][at]
        subject = f"card {card.index} ({fleet.kinds[fleet.kind[at, column]].type})"
        if not matcher.suitable[at, column]:
            return f"{subject} {self._unsuitable(card, fleet.usable[at, column])}"
        if card.unavailable:
            return f"{subject} is {card.unavailable}"
        capacity = self._reservations.capacity
        foreign = capacity.empty[fleet.vacancy, column][at]
        jobs = int(foreign - self._room[fleet.vacancy, column][at])
        free_mb = self._room[fleet.free, column][at]
        holder = f"{card.holder or 'another process'} holds {reading(card.foreign_mb)}" if foreign else ""
        if matcher.share_mb[at, column] == np.inf or (jobs and free_mb < 0 and not foreign):
            if not jobs:
                return f"{subject} is taken: {holder}"
            return f"{subject} is busy with {count(jobs, 'job')}" + (holder and f", and {holder}")
        is_live = card.foreign_mb or capacity.overused[column]
        free, needed = reading(free_mb) if is_live else size(free_mb), size(matcher.share_mb[at, column])
        return f"{subject} has {free} free, of the {needed} needed" + (holder and f": {holder}")

    def _unsuitable(self, card: Card, usable_mb: float) -> str:
        request = self._matcher.request
        if not type_matches(card.type, request.gpu_types):
            return f"is not of type {' or '.join(request.gpu_types)}"
        if obstacle := card.obstacle_to(request):
            return obstacle
        if request.gpus > 1 and is_mig(card.type):
            return "is a MIG slice, which can't be used together with other cards"
        if card.total_mb is None:
            return "has unknown memory, so it takes only requests for whole cards"
        most_mb = usable_mb if card.unified else nominal_mb(card.total_mb)
        if request.vram_mb and request.vram_mb > most_mb:
            return f"can give {size(most_mb)} at most, of the {size(request.vram_mb)} needed"
        return "would take its project or its owner over a limit"
