"""Stopping preemptible jobs of lower priority: only if that makes enough room, and as few as can be."""

from typing import NamedTuple

import numpy as np

from .demand import Ask, Demand, Misses
from .fleet import FIRST_CARD, Flags, Floats, Ints
from .ledger import Ledger, release_in_turn
from .model import Job, JobId, Running
from .ordering import aged_priority
from .placement import pick_cards
from .reservations import Holds

# Every set of victims is tried on nodes with at most this many to choose from.
_EXACT_UP_TO = 10
_SHORTLIST = 8


class Claim(NamedTuple):
    """The nodes that a job gets once the stopping jobs there, and these new victims, are gone."""

    columns: Ints
    victims: list[JobId]


class Preemptor:
    """One pass's view of the room that is about to come free, or could be made to."""

    def __init__(self, ledger: Ledger, holds: Holds, now: float) -> None:
        self._ledger, self._holds, self._now = ledger, holds, now
        settings = ledger.fleet.settings
        self._stopping = [run.job.id for run in ledger.runs.values() if run.stopping]
        # A job that got its turn by ageing keeps that standing, or it would be preempted as it starts.
        self._standing = {
            run.job.id: aged_priority(run.job, run.started_s, settings)
            for run in ledger.runs.values()
            if run.job.preemptible and settings.preemption and not run.stopping
        }
        self.lowest = -np.inf if self._stopping else min(self._standing.values(), default=np.inf)
        """Only jobs of a higher priority than this have anything to claim."""
        self._coming = self._held_by(self._stopping) if self.lowest < np.inf else ledger.room[:0]
        self._claimed = np.zeros(len(ledger.fleet.nodes), dtype=bool)
        self._misses: dict[int, Misses] = {}
        self._below: dict[int, tuple[Ints, Floats]] = {}

    def hopeless(self, priority: int, ask: Ask) -> bool:
        return priority in self._misses and self._misses[priority].covers(ask)

    def claim(self, job: Job, demand: Demand) -> Claim | None:
        ledger = self._ledger
        among = demand.eligible & (self._claimed | (self._holds.until == np.inf))
        room = ledger.room + self._coming
        victims: list[JobId] = []
        if not demand.fits(room, among):
            parts, theirs = self._preemptible_below(job.priority)
            among &= demand.fit(room + theirs).nodes
            if np.count_nonzero(among) < demand.request.nodes:
                self._misses.setdefault(job.priority, Misses()).add(demand.ask)
                return None
            victims = self._fewest_victims(demand, room, among, parts[among[ledger.node[parts]]])
            self._stop(victims)
            room = ledger.room + self._coming
        fit = demand.fit(room, among=among)
        fitting = np.flatnonzero(fit.nodes)
        at = np.sort(
            fitting[np.argsort(~self._coming[:, fitting].any(axis=0), kind="stable")][: demand.request.nodes]
        )
        charge = demand.charge(room[:, at], at, pick_cards(demand, room[:, at], at, fit.cards[:, at]))
        self._coming[:, at] -= charge
        self._claimed[at] = True
        self._holds.keep(job, at, room[:, at] - charge, self._now)
        return Claim(at, victims)

    def _stop(self, victims: list[JobId]) -> None:
        freed = self._held_by(victims)
        self._coming += freed
        gone = self._parts(victims)
        for priority, (parts, theirs) in self._below.items():
            listed = np.isin(parts, gone)
            self._below[priority] = (parts[~listed], theirs - self._ledger.total(parts[listed]))
        for victim in victims:
            del self._standing[victim]

    def _preemptible_below(self, priority: int) -> tuple[Ints, Floats]:
        if priority not in self._below:
            parts = self._parts(
                [job_id for job_id, standing in self._standing.items() if standing < priority]
            )
            self._below[priority] = (parts, self._ledger.total(parts))
        return self._below[priority]

    def _fewest_victims(self, demand: Demand, room: Floats, among: Flags, parts: Ints) -> list[JobId]:
        ledger, wanted = self._ledger, demand.request.nodes
        ready = demand.fit(room, among=among).nodes
        parts = parts[~ready[ledger.node[parts]]]
        missing = wanted - int(np.count_nonzero(ready))
        costs = np.zeros(len(ledger.node))
        costs[parts] = [self._cost(ledger.runs[ledger.owners[part]], wanted) for part in parts.tolist()]
        sets = [
            self._cheapest_set(demand, room, parts[ledger.node[parts] == column], costs)
            for column in self._shortlist(demand, room, parts, costs)[: missing + _SHORTLIST].tolist()
        ]
        chosen = np.concatenate(sorted(sets, key=lambda chosen: float(costs[chosen].sum()))[:missing])
        victims = list(
            dict.fromkeys(ledger.owners[part] for part in chosen[np.argsort(-costs[chosen])].tolist())
        )
        if wanted > 1:
            # A gang among the victims may have freed other nodes as well.
            for victim in list(victims):
                rest = [other for other in victims if other != victim]
                if demand.fits(room + self._held_by(rest), among):
                    victims = rest
        return victims

    def _cost(self, run: Running, wanted: int) -> float:
        """About 1 a victim; the small change prefers low priority, and then little work lost."""
        lost_s = max(self._now - run.started_s, 0) * max(run.job.request.gpus, 1) * len(run.allocations)
        small_change = (self._standing[run.job.id] + lost_s / (lost_s + 3600)) * 1e-5
        return 1 / min(len(run.allocations), wanted) + small_change

    def _shortlist(self, demand: Demand, room: Floats, parts: Ints, costs: Floats) -> Ints:
        """Nodes by the cost of stopping their largest jobs first."""
        ledger = self._ledger
        largest = costs[parts] - ledger.charges[FIRST_CARD:, parts].sum(axis=0)
        parts, rooms = release_in_turn(ledger, room, parts, largest)
        at, spent = ledger.node[parts], costs[parts].cumsum()
        spent -= (spent - costs[parts])[np.searchsorted(at, at)]
        fitting = np.flatnonzero(demand.fit(rooms, at).nodes)
        first = fitting[np.unique(at[fitting], return_index=True)[1]]
        return at[first[spent[first].round(9).argsort(kind="stable")]]

    def _cheapest_set(self, demand: Demand, room: Floats, parts: Ints, costs: Floats) -> Ints:
        """The parts to stop on one node."""
        if len(parts) > _EXACT_UP_TO:
            return self._spare_the_needless(demand, room, parts, costs)
        sets = (np.arange(1, 2 ** len(parts)) >> np.arange(len(parts))[:, None]) & 1
        spent = np.where(self._enough(demand, room, parts, sets), costs[parts] @ sets, np.inf)
        return parts[np.flatnonzero(sets[:, spent.round(9).argmin()])]

    def _spare_the_needless(self, demand: Demand, room: Floats, parts: Ints, costs: Floats) -> Ints:
        """Start from all of them, and spare the smallest that is not needed until none can be spared."""
        parts = parts[
            np.lexsort(
                (
                    -costs[parts],
                    *self._ledger.charges[:FIRST_CARD, parts],
                    self._ledger.charges[FIRST_CARD:, parts].sum(axis=0),
                )
            )
        ]
        while True:
            needless = self._enough(demand, room, parts, 1 - np.eye(len(parts), dtype=np.intp))
            if not needless.any():
                return parts
            parts = np.delete(parts, needless.argmax())

    def _enough(self, demand: Demand, room: Floats, parts: Ints, sets: Ints) -> Flags:
        at = np.full(sets.shape[1], self._ledger.node[parts[0]])
        return demand.fit(room[:, at] + self._ledger.charges[:, parts] @ sets, at).nodes

    def _parts(self, job_ids: list[JobId]) -> Ints:
        return np.array([part for job_id in job_ids for part in self._ledger.parts_of(job_id)], dtype=np.intp)

    def _held_by(self, job_ids: list[JobId]) -> Floats:
        return self._ledger.total(self._parts(job_ids))
