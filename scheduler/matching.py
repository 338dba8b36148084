"""Matching a job's constraints against the nodes and cards: the one test of whether a job fits."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from .gpu_types import is_mig, nominal_mb, type_matches
from .model import NO_FILES, Allocation, CardUse, Request
from .node_arrays import (
    CPU,
    EVERY_NODE,
    RAM,
    SLOTS,
    CardKind,
    Columns,
    Flags,
    Floats,
    Ints,
    NodeArrays,
    millis,
)
from .off_limits import OffLimits


class Constraints(NamedTuple):
    """Everything about a job that decides where it may run. Jobs with equal constraints share work."""

    request: Request
    user: str | None = None
    """None where the user makes no difference: an admin, or a fleet that is open to everyone."""
    avoid: frozenset[str] = frozenset()
    most_part: float = 1.0
    """The largest part of each card that its quotas still allow."""
    off_limits: OffLimits | None = None


class Fit(NamedTuple):
    """The nodes where one node's part of a request fits, and the cards that could hold it."""

    nodes: Flags
    cards: Flags


def card_fit(request: Request, kind: CardKind) -> tuple[float, bool]:
    """Return the MiB of a share of such a card (infinite if it can't have one), and if it may go whole."""
    # A process sees one MIG slice at most, so slices are of no use to a job that wants several cards.
    if (
        not kind.type
        or not type_matches(kind.type, request.gpu_types)
        or (request.gpus > 1 and is_mig(kind.type))
    ):
        return np.inf, False
    vram_mb = request.vram_mb
    if request.gpu_fraction is not None and request.gpu_fraction < 1:
        vram_mb = round(request.gpu_fraction * kind.usable_mb)
    if vram_mb is None:
        return np.inf, True
    if kind.total_mb is None:
        return np.inf, False
    share_mb = max(vram_mb, 1) if vram_mb <= kind.usable_mb and not request.exclusive else np.inf
    if kind.unified:
        return share_mb, request.exclusive and vram_mb <= kind.usable_mb
    return share_mb, vram_mb <= nominal_mb(kind.total_mb)


def part_of_card(share_mb: float, kind: CardKind) -> float:
    return min(1.0, share_mb / max(kind.usable_mb, 1))


class Matcher:
    """Tests one set of constraints against all of a fleet's nodes and cards at once."""

    def __init__(self, fleet: NodeArrays, constraints: Constraints, if_mended: bool = False) -> None:
        """With `if_mended`, cards count even where what the request needs doesn't work on them."""
        self.fleet, self.constraints, self.request = fleet, constraints, constraints.request
        self.gpus, self.cpu = constraints.request.gpus, millis(constraints.request.cpus)
        needs = () if if_mended else constraints.request.labels
        terms = [
            card_fit(constraints.request, kind) if kind.cannot_run.isdisjoint(needs) else (np.inf, False)
            for kind in fleet.kinds
        ]
        if constraints.most_part < 1:
            terms = [
                (share_mb if part_of_card(share_mb, kind) <= constraints.most_part else np.inf, False)
                for (share_mb, _), kind in zip(terms, fleet.kinds, strict=True)
            ]
        self._share_mb = np.array([share_mb for share_mb, _ in terms])
        self._may_go_whole = np.array([whole for _, whole in terms])
        self._shares = bool(self._share_mb.min() < np.inf)

    @cached_property
    def share_mb(self) -> Floats:
        return self._share_mb[self.fleet.kind]

    @cached_property
    def may_go_whole(self) -> Flags:
        return self._may_go_whole[self.fleet.kind]

    @cached_property
    def suitable(self) -> Flags:
        """Return the cards that would do if they were empty."""
        return np.asarray(self.may_go_whole | (self.share_mb < np.inf))

    @cached_property
    def slowest(self) -> Floats:
        """Return the speed of each node's slowest suitable card."""
        return np.asarray(np.where(self.suitable, self.fleet.speed, self.fleet.top_speed).min(axis=0))

    @cached_property
    def wanted(self) -> Flags:
        """Return the nodes that the request's own pin, labels and exclusions allow."""
        wanted = self.fleet.labelled(self.request.labels)
        if self.request.exclude:
            wanted = wanted & ~self.fleet.named(self.request.exclude)
        return wanted if self.request.node is None else wanted & self.fleet.named([self.request.node])

    @cached_property
    def eligible(self) -> Flags:
        """Return the nodes that may take the job now, room aside."""
        eligible: Flags = self.wanted & self.fleet.up & self.fleet.open_to(self.constraints.user)
        if self.constraints.off_limits:
            eligible = eligible & self.constraints.off_limits.open
        if self.request.files.disk_mb or self.request.files.model_mb:
            eligible = eligible & self.has_disk
        return eligible & ~self.fleet.named(self.constraints.avoid) if self.constraints.avoid else eligible

    @cached_property
    def has_disk(self) -> Flags:
        return self.fleet.has_disk_for(self.request.files)

    @cached_property
    def has_model(self) -> Flags:
        return self.fleet.has_model(self.request.files.model)

    def _allowed(self, room: Floats, at: Columns = EVERY_NODE) -> Floats:
        off_limits = self.constraints.off_limits
        return room - off_limits.taken[:, at] if off_limits else room

    def fitting_cards(self, room: Floats, at: Columns = EVERY_NODE) -> Flags:
        """Return the cards that could hold the job in this room, from which nothing off limits is taken."""
        fleet = self.fleet
        cards = (room[fleet.vacancy] >= 0) & self.may_go_whole[:, at]
        if self._shares:
            cards |= room[fleet.free] >= self.share_mb[:, at]
        return cards

    def most_cpu(self, room: Floats, among: Flags) -> float:
        """Return the most CPU thousandths that enough of these nodes have beside the cards; -1 if too few."""
        room = self._allowed(room)
        free = room[CPU, among & (self.fitting_cards(room).sum(axis=0) >= self.gpus)]
        return float(np.sort(free)[-self.request.nodes]) if len(free) >= self.request.nodes else -1.0

    def fit(self, room: Floats, at: Columns = EVERY_NODE, among: Flags | None = None) -> Fit:
        """Find the columns of `room`, standing for the nodes `at`, that hold one node's part of the job."""
        fleet, ram_mb, room = self.fleet, self.request.ram_mb, self._allowed(room, at)
        nodes = (self.eligible if among is None else among)[at] & (room[CPU] >= self.cpu) & (room[SLOTS] >= 1)
        nodes &= room[RAM] >= ram_mb
        if not self.gpus:
            return Fit(nodes, np.zeros((fleet.width, len(nodes)), dtype=bool))
        cards = self.fitting_cards(room, at)
        if fleet.has_unified:
            drawn_mb = self.gpus * np.minimum(self.share_mb[:, at], fleet.usable[:, at])
            cards &= ~fleet.unified[:, at] | (room[RAM] >= ram_mb + drawn_mb)
        return Fit(nodes & (cards.sum(axis=0) >= self.gpus), cards)

    def fits(self, room: Floats, among: Flags | None = None) -> bool:
        """Return whether all of the request, on all its nodes, fits."""
        return bool(np.count_nonzero(self.fit(room, among=among).nodes) >= self.request.nodes)

    def charge(self, room: Floats, at: Ints, picked: Flags) -> Floats:
        """Return what the job takes from each column of `room` if it gets the `picked` cards there."""
        fleet = self.fleet
        share_mb, usable_mb = self.share_mb[:, at], fleet.usable[:, at]
        charge = np.empty_like(room)
        charge[CPU], charge[RAM], charge[SLOTS] = self.cpu, self.request.ram_mb, 1
        # A whole card is charged one MiB more than it has, which leaves room for no share at all.
        charge[fleet.free] = np.where(room[fleet.free] >= share_mb, share_mb, usable_mb + 1) * picked
        charge[fleet.vacancy] = picked
        if fleet.has_unified:
            charge[RAM] += (np.minimum(charge[fleet.free], usable_mb) * fleet.unified[:, at]).sum(axis=0)
        return charge

    def allocation(self, column: int, charge: Floats) -> Allocation:
        """Convert a charge on one node to an `Allocation`."""
        fleet = self.fleet
        taken = zip(
            fleet.cards[column], charge[fleet.free].tolist(), fleet.usable[:, column].tolist(), strict=False
        )
        cards = tuple(
            CardUse(card.index, int(min(mb, usable)), mb > usable) for card, mb, usable in taken if mb
        )
        return Allocation(fleet.nodes[column].name, cards, self.request.cpus, self.request.ram_mb)


class FailedFits:
    """Constraints that did not fit a room that only shrinks, so that no larger ones need be tried."""

    def __init__(self) -> None:
        self._smallest: dict[object, list[tuple[float, float, int, int]]] = {}

    def covers(self, constraints: Constraints) -> bool:
        """Return whether these constraints are at least as large as some that failed."""
        vram, cpus, ram_mb, nodes = sizes_of(constraints.request)
        known = self._smallest.get(family_of(*constraints), ())
        return any(a <= vram and b <= cpus and c <= ram_mb and d <= nodes for a, b, c, d in known)

    def add(self, constraints: Constraints) -> None:
        sizes = sizes_of(constraints.request)
        known = self._smallest.setdefault(family_of(*constraints), [])
        known[:] = [other for other in known if any(a < b for a, b in zip(other, sizes, strict=True))]
        known.append(sizes)


def sizes_of(request: Request) -> tuple[float, float, int, int]:
    return request.gpu_fraction or request.vram_mb or 0, request.cpus, request.ram_mb, request.nodes


def family_of(request: Request, user: str | None, avoid: frozenset[str], *others: object) -> object:
    """Return constraints without their sizes. In one family, a larger job fits only if a smaller does."""
    return (
        request.vram_mb is None, request.gpu_fraction is None, request.exclusive, request.gpus,
        request.gpu_types, frozenset(request.labels.items()) if request.labels else None, request.node,
        None if request.files is NO_FILES else request.files, request.exclude, user, avoid, others,
    )  # fmt: skip
