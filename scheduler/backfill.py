"""Reservations for blocked jobs, and which jobs may use the reserved room meanwhile (backfill)."""

import numpy as np

from .capacity import STARTED, Capacity, release_in_order
from .matching import Matcher
from .model import Job, JobId
from .node_arrays import Flags, Floats, Ints
from .placement import pick_cards

# On a large fleet, room is nearly always found among this many of the first parts to end.
_FIRST_TO_END = 512


class BackfillReservations:
    """The reservations of one pass. Each pass works them out again, so none is stored."""

    def __init__(self, capacity: Capacity, now: float) -> None:
        self.capacity, self.now = capacity, now
        self.until = np.full(len(capacity.fleet.nodes), np.inf)
        """When each node's reservation should begin."""
        self.reserved_for: dict[int, JobId] = {}
        self._spare = np.full_like(capacity.room, np.inf)
        self._depth = np.full(len(self.until), capacity.fleet.settings.reservations) * capacity.fleet.up
        """How many more of the jobs that could run on each node may get a reservation."""
        self.exhausted = not self._depth.any()

    @property
    def reservable(self) -> Flags:
        return np.asarray(self._depth > 0)

    def lasting_room(self) -> Floats:
        """Return the room for a job that may outlast every reservation."""
        return np.minimum(self.capacity.room, self._spare) if self.reserved_for else self.capacity.room

    def room_for(self, job: Job, matcher: Matcher) -> Floats:
        """Return the room that this job may use: all of it on nodes where it should end in time."""
        if not self.reserved_for:
            return self.capacity.room
        return np.where(self._ends_in_time(job, matcher), self.capacity.room, self.lasting_room())

    def longest_backfill_s(self, matcher: Matcher) -> float:
        """Return the longest run time for which the request finds room; negative if it finds none."""
        wanted = matcher.request.nodes
        fitting = matcher.fit(self.capacity.room).nodes
        if np.count_nonzero(fitting) < wanted:
            return -1.0
        if not self.reserved_for:
            return np.inf
        until = np.where(matcher.fit(self.lasting_room()).nodes, np.inf, self.until)[fitting]
        return float(np.sort(until)[-wanted] - self.now)

    def note_start(self, job: Job, matcher: Matcher, columns: Ints, charges: Floats) -> None:
        """Take a started job out of the spare room of reservations that it may outlast."""
        if self.reserved_for:
            self._spare[:, columns] -= charges * ~self._ends_in_time(job, matcher)[columns]

    def keep(self, job: Job, columns: Ints, spare: Floats, until: float) -> None:
        """Let jobs that last beyond `until` use no more than `spare` on these nodes."""
        self._spare[:, columns] = np.minimum(self._spare[:, columns], spare)
        self.until[columns] = np.minimum(self.until[columns], until)
        self._depth[columns] = 0
        self.exhausted = not self._depth.any()
        for column in columns.tolist():
            self.reserved_for.setdefault(column, job.id)

    def reserve(self, job: Job, matcher: Matcher, periods: int) -> Ints | None:
        """Reserve and return the nodes where the job should fit soonest; None if none can be reserved.

        The limit on reservations counts per node, so a job stuck on one busy node, or one type of card,
        does not stop jobs that wait for other hardware from getting theirs.
        """
        capacity = self.capacity
        among = matcher.fit(capacity.empty).nodes & self.reservable
        if np.count_nonzero(among) < matcher.request.nodes:
            return None
        self._depth -= among
        parts = capacity.parts_on(among)
        columns, spare, until = self._soonest(matcher, among, parts, capacity.expect_ends(parts, self.now))
        self.keep(job, columns, spare, self.now if periods >= 1 else until)
        if periods >= 2:
            # Estimates can be wrong for ever, and move the reservation from node to node. The nodes whose
            # blockers started first can only drain, so keeping those too makes the start certain.
            started = capacity.details[STARTED, parts]
            self.keep(job, *self._soonest(matcher, among, parts, started)[:2], self.now)
        return columns

    def _soonest(
        self, matcher: Matcher, among: Flags, parts: Ints, end_s: Floats
    ) -> tuple[Ints, Floats, float]:
        """Return the first nodes to fit if `parts` end at `end_s`, their spare room, and when they fit."""
        if len(parts) > _FIRST_TO_END:
            early = end_s <= np.partition(end_s, _FIRST_TO_END)[_FIRST_TO_END]
            at, rooms, when = self._first_fits(matcher, among, parts[early], end_s[early])
        if len(parts) <= _FIRST_TO_END or len(at) < matcher.request.nodes:
            at, rooms, when = self._first_fits(matcher, among, parts, end_s)
        charge = matcher.charge(rooms, at, pick_cards(matcher, rooms, at, matcher.fit(rooms, at).cards))
        return at, rooms - charge, max(float(when.max()), self.now)

    def _first_fits(
        self, matcher: Matcher, among: Flags, parts: Ints, end_s: Floats
    ) -> tuple[Ints, Floats, Floats]:
        """Return the nodes that fit first, up to the number wanted, with the room and the time for each."""
        capacity = self.capacity
        ends = np.empty(len(capacity.node))
        ends[parts] = end_s
        parts, rooms = release_in_order(capacity, capacity.room, parts, end_s)
        already = np.flatnonzero(among)
        at = np.concatenate([already, capacity.node[parts]])
        rooms = np.concatenate([capacity.room.take(already, axis=1), rooms], axis=1)
        when = np.concatenate([np.full(len(already), -np.inf), ends[parts]])
        fitting = np.flatnonzero(matcher.fit(rooms, at).nodes)
        first = fitting[np.unique(at[fitting], return_index=True)[1]]
        won = np.sort(first[when[first].argsort(kind="stable")[: matcher.request.nodes]])
        return at[won], rooms[:, won], when[won]

    def _ends_in_time(self, job: Job, matcher: Matcher) -> Flags:
        """Return the nodes on which the job should end before their reservation begins."""
        run_s: Floats | float = np.inf
        if estimate := job.estimate:
            run_s = estimate.p90_s * (
                estimate.speed / matcher.slowest if estimate.speed and matcher.gpus else 1
            )
        run_s = np.minimum(run_s, job.time_limit_s or np.inf)
        return np.asarray((self.now + run_s <= self.until) & (self.until > self.now))
