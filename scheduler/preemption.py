"""Stopping jobs for one that goes before them: only if that makes enough room, and as few as can be."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .backfill import BackfillReservations
from .capacity import GPUS, NODES, PRIORITY, STARTED, STOPPING, Capacity, release_in_order
from .matching import Constraints, FailedFits, Matcher
from .model import Job, JobId
from .node_arrays import FIRST_CARD, Flags, Floats, Ints
from .placement import pick_cards

# Every set of victims is tried on nodes with at most this many to choose from.
_EXACT_UP_TO = 10
_SHORTLIST = 8
# The priority that a borrower which is not preemptible counts as, when its node's owner chooses victims.
_NOT_PREEMPTIBLE = 1000


class PreemptionPlan(NamedTuple):
    """The nodes that a job gets once the stopping jobs there, and these new victims, are gone."""

    columns: Ints
    victims: list[JobId]


class Preemptor:
    """Plans one pass's preemptions, counting on the room of jobs that are stopping already."""

    def __init__(
        self, capacity: Capacity, reservations: BackfillReservations, now: float, at_home: Collection[JobId]
    ) -> None:
        """`at_home` are the jobs on their own users' nodes, which only those users' jobs may preempt."""
        self._capacity, self._reservations, self._now = capacity, reservations, now
        parts = np.flatnonzero(capacity.node >= 0)
        stopping = parts[capacity.details[STOPPING, parts] > 0]
        self._preemptible = parts[capacity.details[PRIORITY, parts] < np.inf]
        if at_home:
            self._preemptible = np.setdiff1d(self._preemptible, capacity.parts_of(at_home))
        lowest = capacity.details[PRIORITY, self._preemptible].min(initial=np.inf)
        self.lowest = -np.inf if len(stopping) else float(lowest)
        """Only jobs of a higher priority than this can gain from `plan_for`."""
        self._being_freed = capacity.held_by(stopping) if len(stopping) else np.zeros_like(capacity.room)
        self._leaving = set(stopping.tolist())
        self._taken = np.zeros(len(capacity.fleet.nodes), dtype=bool)
        self._failed: dict[int, FailedFits] = {}
        self._below: dict[int, tuple[Ints, Floats]] = {}

    def known_to_fail(self, priority: int, constraints: Constraints) -> bool:
        return priority in self._failed and self._failed[priority].covers(constraints)

    def most_room(self, priority: int) -> Floats:
        """Return the room if every stopping job, and every job that this priority may preempt, were gone."""
        if priority <= self.lowest:
            return self._capacity.room
        return self._capacity.room + self._being_freed + self._preemptible_below(priority)[1]

    def plan_for(self, job: Job, matcher: Matcher) -> PreemptionPlan | None:
        """Choose nodes and victims for the job, and keep the room for it; None if it still won't fit."""
        among = matcher.eligible & (self._taken | (self._reservations.until == np.inf))
        planned = self._plan(job, matcher, among, *self._preemptible_below(job.priority))
        if planned is None:
            self._failed.setdefault(job.priority, FailedFits()).add(matcher.constraints)
        return planned

    def plan_for_owner(self, job: Job, matcher: Matcher, own: Flags) -> PreemptionPlan | None:
        """Do as `plan_for` on the user's `own` nodes, where any job of another user may be stopped too."""
        capacity = self._capacity
        borrowers = [
            part
            for part in capacity.parts_on(own).tolist()
            if part not in self._leaving
            and (
                capacity.runs[capacity.owners[part]].job.user != job.user
                or capacity.details[PRIORITY, part] < job.priority
            )
        ]
        parts = np.array(borrowers, dtype=np.intp)
        return self._plan(job, matcher, matcher.eligible & own, parts, capacity.held_by(parts))

    def is_freeing(self, nodes: Flags) -> bool:
        """Tell whether a job is being stopped on one of these nodes."""
        return bool(nodes[self._capacity.node[list(self._leaving)]].any())

    def _plan(
        self, job: Job, matcher: Matcher, among: Flags, parts: Ints, theirs: Floats
    ) -> PreemptionPlan | None:
        """Make room on some of the nodes `among`, by stopping some of `parts`, which hold `theirs`."""
        capacity = self._capacity
        room = capacity.room + self._being_freed
        victims: list[JobId] = []
        if not matcher.fits(room, among):
            among &= matcher.fit(room + theirs).nodes
            if np.count_nonzero(among) < matcher.request.nodes:
                return None
            victims = self._fewest_victims(matcher, room, among, parts[among[capacity.node[parts]]])
            self._stop(victims)
            room = capacity.room + self._being_freed
        fit = matcher.fit(room, among=among)
        fitting = np.flatnonzero(fit.nodes)
        at = np.sort(
            fitting[np.argsort(~self._being_freed[:, fitting].any(axis=0), kind="stable")][
                : matcher.request.nodes
            ]
        )
        charge = matcher.charge(room[:, at], at, pick_cards(matcher, room[:, at], at, fit.cards[:, at]))
        self._being_freed[:, at] -= charge
        self._taken[at] = True
        self._reservations.keep(job, at, room[:, at] - charge, self._now)
        return PreemptionPlan(at, victims)

    def _stop(self, victims: list[JobId]) -> None:
        """Count these victims' room as being freed."""
        freed = self._held_by(victims)
        self._being_freed += freed
        gone = self._capacity.parts_of(victims)
        self._leaving.update(gone.tolist())
        for priority, (parts, theirs) in self._below.items():
            listed = np.isin(parts, gone)
            self._below[priority] = (parts[~listed], theirs - self._capacity.held_by(parts[listed]))
        self._preemptible = self._preemptible[~np.isin(self._preemptible, gone)]

    def _preemptible_below(self, priority: int) -> tuple[Ints, Floats]:
        """Return the parts that a job of this priority may preempt, and the room that they take."""
        if priority not in self._below:
            capacity, parts = self._capacity, self._preemptible
            parts = capacity.in_order(parts[capacity.details[PRIORITY, parts] < priority])
            self._below[priority] = (parts, self._capacity.held_by(parts))
        return self._below[priority]

    def _fewest_victims(self, matcher: Matcher, room: Floats, among: Flags, parts: Ints) -> list[JobId]:
        capacity, wanted = self._capacity, matcher.request.nodes
        ready = matcher.fit(room, among=among).nodes
        parts = parts[~ready[capacity.node[parts]]]
        missing = wanted - int(np.count_nonzero(ready))
        costs = np.zeros(len(capacity.node))
        costs[parts] = self._costs(parts, wanted)
        sets = [
            self._cheapest_set(matcher, room, parts[capacity.node[parts] == column], costs)
            for column in self._shortlist(matcher, room, parts, costs)[: missing + _SHORTLIST].tolist()
        ]
        chosen = np.concatenate(sorted(sets, key=lambda chosen: float(costs[chosen].sum()))[:missing])
        victims = list(
            dict.fromkeys(capacity.owners[part] for part in chosen[np.argsort(-costs[chosen])].tolist())
        )
        if wanted > 1:
            # A gang among the victims may have freed other nodes as well.
            for victim in list(victims):
                rest = [other for other in victims if other != victim]
                if matcher.fits(room + self._held_by(rest), among):
                    victims = rest
        return victims

    def _costs(self, parts: Ints, wanted: int) -> Floats:
        """Return about 1 for each victim. Low priority, and then little work lost, break ties."""
        priority, gpus, nodes, started_s = self._capacity.details[[PRIORITY, GPUS, NODES, STARTED]].take(
            parts, 1
        )
        lost_s = np.maximum(self._now - started_s, 0) * np.maximum(gpus, 1) * nodes
        tie_break = (np.nan_to_num(priority, posinf=_NOT_PREEMPTIBLE) + lost_s / (lost_s + 3600)) * 1e-5
        return np.asarray(1 / np.minimum(nodes, wanted) + tie_break)

    def _shortlist(self, matcher: Matcher, room: Floats, parts: Ints, costs: Floats) -> Ints:
        """Rank nodes by the cost of stopping their largest jobs first."""
        capacity = self._capacity
        largest = costs[parts] - capacity.charges[FIRST_CARD:, parts].sum(axis=0)
        parts, rooms = release_in_order(capacity, room, parts, largest)
        at, spent = capacity.node[parts], costs[parts].cumsum()
        spent -= (spent - costs[parts])[np.searchsorted(at, at)]
        fitting = np.flatnonzero(matcher.fit(rooms, at).nodes)
        first = fitting[np.unique(at[fitting], return_index=True)[1]]
        return at[first[spent[first].round(9).argsort(kind="stable")]]

    def _cheapest_set(self, matcher: Matcher, room: Floats, parts: Ints, costs: Floats) -> Ints:
        """Choose the parts to stop on one node."""
        if len(parts) > _EXACT_UP_TO:
            return self._minimal_set(matcher, room, parts, costs)
        sets = (np.arange(1, 2 ** len(parts)) >> np.arange(len(parts))[:, None]) & 1
        spent = np.where(self._enough(matcher, room, parts, sets), costs[parts] @ sets, np.inf)
        return parts[np.flatnonzero(sets[:, spent.round(9).argmin()])]

    def _minimal_set(self, matcher: Matcher, room: Floats, parts: Ints, costs: Floats) -> Ints:
        """Start from all the parts, and drop the smallest that is not needed until all are needed."""
        parts = parts[
            np.lexsort(
                (
                    -costs[parts],
                    *self._capacity.charges[:FIRST_CARD, parts],
                    self._capacity.charges[FIRST_CARD:, parts].sum(axis=0),
                )
            )
        ]
        while True:
            needless = self._enough(matcher, room, parts, 1 - np.eye(len(parts), dtype=np.intp))
            if not needless.any():
                return parts
            parts = np.delete(parts, needless.argmax())

    def _enough(self, matcher: Matcher, room: Floats, parts: Ints, sets: Ints) -> Flags:
        """Return, for each set of one node's parts, whether stopping it makes the job fit."""
        at = np.full(sets.shape[1], self._capacity.node[parts[0]])
        return matcher.fit(room[:, at] + self._capacity.charges[:, parts] @ sets, at).nodes

    def _held_by(self, job_ids: list[JobId]) -> Floats:
        return self._capacity.held_by(self._capacity.parts_of(job_ids))
