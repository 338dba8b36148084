"""Room kept for blocked jobs, and what may still run there meanwhile (backfill)."""

import numpy as np

from .demand import Demand
from .fleet import Flags, Floats, Ints
from .ledger import Ledger, release_in_turn
from .model import Job, JobId
from .placement import pick_cards


class Holds:
    """The reservations of one pass. They are worked out afresh each time, so nothing needs storing."""

    def __init__(self, ledger: Ledger, now: float) -> None:
        self.ledger, self.now = ledger, now
        self.until = np.full(len(ledger.fleet.nodes), np.inf)
        """When each node's reservation should begin."""
        self.holder: dict[int, JobId] = {}
        self._spare = np.full_like(ledger.room, np.inf)
        self._depth = np.full(len(self.until), ledger.fleet.settings.reservations) * ledger.fleet.up
        """How many more of the jobs that could run on each node may get a reservation."""
        self.exhausted = not self._depth.any()

    def lasting_room(self) -> Floats:
        """The room for a job that may outlast every reservation."""
        return np.minimum(self.ledger.room, self._spare) if self.holder else self.ledger.room

    def room_for(self, job: Job, demand: Demand) -> Floats:
        """The room that this job may use: all of it on nodes where it should end in time."""
        if not self.holder:
            return self.ledger.room
        return np.where(self._ends_in_time(job, demand), self.ledger.room, self.lasting_room())

    def longest_backfill_s(self, demand: Demand) -> float:
        """The longest run for which the request finds room; negative if there is none however short."""
        wanted = demand.request.nodes
        fitting = demand.fit(self.ledger.room).nodes
        if np.count_nonzero(fitting) < wanted:
            return -1.0
        if not self.holder:
            return np.inf
        until = np.where(demand.fit(self.lasting_room()).nodes, np.inf, self.until)[fitting]
        return float(np.sort(until)[-wanted] - self.now)

    def note_start(self, job: Job, demand: Demand, columns: Ints, charges: Floats) -> None:
        if self.holder:
            self._spare[:, columns] -= charges * ~self._ends_in_time(job, demand)[columns]

    def keep(self, job: Job, columns: Ints, spare: Floats, until: float) -> None:
        """Let jobs that last beyond `until` use no more than `spare` on these nodes."""
        self._spare[:, columns] = np.minimum(self._spare[:, columns], spare)
        self.until[columns] = np.minimum(self.until[columns], until)
        for column in columns.tolist():
            self.holder.setdefault(column, job.id)

    def reserve(self, job: Job, demand: Demand, ages: int) -> Ints | None:
        """Keep the nodes where the job should fit soonest; None if earlier jobs wait for all of them.

        The limit on reservations counts per node, so a job stuck on one busy node, or one type of card,
        does not stop jobs that wait for other hardware from getting theirs.
        """
        ledger = self.ledger
        among = demand.fit(ledger.empty).nodes & (self.until == np.inf) & (self._depth > 0)
        if np.count_nonzero(among) < demand.request.nodes:
            return None
        self._depth -= among
        self.exhausted = not self._depth.any()
        parts = ledger.parts_on(among)
        columns, spare, until = self._soonest(demand, among, parts, ledger.expect_ends(parts, self.now))
        self.keep(job, columns, spare, self.now if ages >= 1 else until)
        if ages >= 2:
            # Estimates can be wrong for ever, and move the reservation from node to node. The nodes whose
            # blockers started first can only drain, so keeping those too makes the start certain.
            started = np.array([ledger.runs[ledger.owners[part]].started_s for part in parts.tolist()])
            self.keep(job, *self._soonest(demand, among, parts, started)[:2], self.now)
        return columns

    def _soonest(self, demand: Demand, among: Flags, parts: Ints, turn: Floats) -> tuple[Ints, Floats, float]:
        """If parts end in the order of `turn`: the first nodes to fit, their spare room, and when."""
        ledger = self.ledger
        turns = np.empty(len(ledger.node))
        turns[parts] = turn
        parts, rooms = release_in_turn(ledger, ledger.room, parts, turn)
        already = np.flatnonzero(among)
        at = np.concatenate([already, ledger.node[parts]])
        rooms = np.concatenate([ledger.room[:, already], rooms], axis=1)
        when = np.concatenate([np.full(len(already), -np.inf), turns[parts]])
        fit = demand.fit(rooms, at)
        fitting = np.flatnonzero(fit.nodes)
        first = fitting[np.unique(at[fitting], return_index=True)[1]]
        won = np.sort(first[when[first].argsort(kind="stable")[: demand.request.nodes]])
        at, rooms = at[won], rooms[:, won]
        charge = demand.charge(rooms, at, pick_cards(demand, rooms, at, fit.cards[:, won]))
        return at, rooms - charge, max(float(when[won].max()), self.now)

    def _ends_in_time(self, job: Job, demand: Demand) -> Flags:
        run_s: Floats | float = np.inf
        if estimate := job.estimate:
            run_s = estimate.p90_s * (
                estimate.speed / demand.slowest if estimate.speed and demand.gpus else 1
            )
        run_s = np.minimum(run_s, job.time_limit_s or np.inf)
        return np.asarray((self.now + run_s <= self.until) & (self.until > self.now))
