"""The order of the queue: priority with ageing, then fair share between users."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from operator import attrgetter

import numpy as np

from .fair_share import cards_held
from .matching import family_of, sizes_of
from .model import Job, JobId, Request, Settings
from .node_arrays import Floats, Ints, NodeArrays
from .off_limits import time_to_leave_s
from .run_times import UNKNOWN_RUN_S, longest_run_s

# Loads below what the whole fleet does in this time make little difference to the handicap.
_SMALL_LOAD_S = 60.0
# Waiting counts half for a user who has lately had this much of the fleet.
_HEAVY_USE = 0.5

_SUBMITTED, _READY, _PRIORITY, _USER, _WORK, _FAMILY, _LONGEST, _TO_LEAVE, _FIRST_SIZE = range(9)
_ROWS = _FIRST_SIZE + 4
_SPARE_NUMBERS = 100
_id_of = attrgetter("id")


def ready_s(job: Job) -> float:
    """Return when the job last became ready to start."""
    return job.submitted_s if job.queued_s is None else job.queued_s


def ageing_periods(job: Job, now: float, settings: Settings) -> int:
    """Count the whole ageing periods that the job has waited. From the first on, it is *overdue*."""
    return int(max(now - ready_s(job), 0) // settings.ageing_s)


def aged_priority(job: Job, now: float, settings: Settings) -> int:
    return job.priority + settings.ageing_points * ageing_periods(job, now, settings)


def card_seconds(job: Job) -> float:
    """Return the job's expected work: its weight in cards times its run time."""
    run_s = job.estimate.p50_s if job.estimate else job.time_limit_s or UNKNOWN_RUN_S
    return cards_held(job.request) * run_s


class OrderedQueue:
    """The jobs that are not held, in the order of one pass.

    Most of a long queue is no easier to start than a job that has just failed to, and the pass skips those.
    """

    def __init__(self, ready: list[Job], table: Floats, order: Ints) -> None:
        self._ready, self._order, self._table = ready, order, table.take(order, axis=1)
        self._may_skip = np.ones(len(order), dtype=bool)
        self._skipped = np.zeros(len(order) + 1, dtype=bool)
        self._families: dict[float, tuple[Ints, Floats]] = {}
        self.top_priority = np.maximum.accumulate(self._table[_PRIORITY, ::-1])[::-1].astype(np.intp)
        """For each place, the highest priority from there on, ageing aside."""

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Job]:
        return (self._ready[at] for at in self._order.tolist())

    def find(self, job_ids: Iterable[JobId]) -> list[tuple[int, Job]]:
        """Return these jobs with their places, in order. `Queue.add` must not have been used."""
        wanted = np.zeros(len(self), dtype=bool)
        wanted[[bisect_left(self._ready, job_id, key=_id_of) for job_id in job_ids]] = True
        return [(at, self._ready[self._order[at]]) for at in np.flatnonzero(wanted[self._order]).tolist()]

    def walk(self, has_limit: Callable[[Job], bool] | None) -> Iterator[tuple[int, Job, float]]:
        """Yield each job that is not skipped, with its place and its `longest_run_s` on the fastest card.

        No job that `has_limit` is skipped.
        """
        if has_limit:
            self._may_skip = np.array([not has_limit(job) for job in self._ready], bool)[self._order]
        at = 0
        while (at := at + int(self._skipped[at:].argmin())) < len(self):
            yield at, self._ready[self._order[at]], float(self._table[_LONGEST, at])
            at += 1

    def skip_like(self, at: int, least: Request, longest_s: float, to_leave_s: float) -> None:
        """Skip this job's family from size `least` up, if of no higher priority and above both times."""
        family = self._table[_FAMILY, at]
        if family not in self._families:
            places = np.flatnonzero((self._table[_FAMILY] == family) & self._may_skip)
            self._families[family] = (places, self._table.take(places, axis=1))
        places, table = self._families[family]
        like = (table[_PRIORITY] <= self._table[_PRIORITY, at]) & (table[_LONGEST] > longest_s)
        like &= table[_TO_LEAVE] > to_leave_s
        like &= (table[_FIRST_SIZE:] >= np.array(sizes_of(least))[:, None]).all(axis=0)
        self._skipped[places[like]] = True


class Queue:
    """The queued jobs. Those that are not held also have a column in a table, for sorting at every pass.

    The table's order breaks ties: by job id, and then in the order of `add`.
    """

    def __init__(self, fleet: NodeArrays, jobs: Iterable[Job], owners: Collection[str] = ()) -> None:
        self._fleet, self._owners = fleet, owners
        self._table: Floats
        self._reset(jobs)

    def copy(self) -> "Queue":
        clone = copy.copy(self)
        clone.jobs, clone._ready = self.jobs.copy(), self._ready.copy()
        return clone

    def update(self, removed: Collection[JobId], added: Collection[Job]) -> None:
        """Move on to a new snapshot. The table stays sorted by id, so `add` must not have been used."""
        gone = sorted(self._index(job_id) for job_id in removed if not self.jobs.pop(job_id).held)
        if gone:
            self._table = np.delete(self._table, gone, axis=1)
            for at in reversed(gone):
                del self._ready[at]
        self.jobs.update({job.id: job for job in added})
        if ready := sorted((job for job in added if not job.held), key=_id_of):
            places = [self._index(job.id) for job in ready]
            self._table = np.insert(self._table, places, self._columns(ready), axis=1)
            for before, (at, job) in enumerate(zip(places, ready, strict=True)):
                self._ready.insert(at + before, job)
        if len(self._family_numbers) + len(self._user_numbers) > 4 * len(self.jobs) + _SPARE_NUMBERS:
            self._reset(self.jobs.values())

    def add(self, job: Job) -> None:
        """Add a job that is not held, or replace a held one by it."""
        self.jobs[job.id] = job
        self._ready.append(job)

    def remove(self, job_id: JobId) -> None:
        del self.jobs[job_id]
        self._has_removed = True

    def users(self) -> set[str]:
        return {job.user for job in self.jobs.values()}

    def ordered(self, usage: Mapping[str, float], now: float) -> OrderedQueue:
        """Sort by aged priority, highest first, and then by the wait less the user's handicap.

        The handicap grows with the user's past usage and with the work that they have queued up to and
        including this job. So users take turns, each user's jobs keep their order, and short work goes
        first. Waiting counts for less while a user has much of the fleet, or a week-long sweep would age
        its way past everyone else.
        """
        settings, table = self._fleet.settings, self._current_table()
        cards = max(self._fleet.card_count, 1)
        # Users are numbered by name here, since the rounding of the running totals depends on their order.
        names = sorted(self._user_numbers)
        by_name = np.argsort([self._user_numbers[name] for name in names]).astype(
            np.min_scalar_type(len(names))
        )
        users = by_name[table[_USER].astype(np.intp)]
        past = np.array([usage.get(name, 0.0) for name in names])[users]
        served = np.minimum(past / (cards * settings.half_life_s / np.log(2)), 1)
        wait_weight = 1 / (1 + (served / _HEAVY_USE) ** 4)
        periods = np.maximum(now - table[_READY], 0) * wait_weight // settings.ageing_s
        rank = -table[_PRIORITY] - settings.ageing_points * periods
        load = past + _running_totals(table[_WORK], users, np.lexsort((table[_SUBMITTED], rank, users)))
        handicap_s = settings.fair_share_s * np.log2(1 + load / (cards * _SMALL_LOAD_S))
        order = np.lexsort((handicap_s.round(3) - (now - table[_SUBMITTED]) * wait_weight, rank))
        return OrderedQueue(self._ready, table, order)

    def _reset(self, jobs: Iterable[Job]) -> None:
        """Build the table from these jobs, forgetting the families and users of jobs that have left."""
        self.jobs = {job.id: job for job in sorted(jobs, key=_id_of)}
        self._family_numbers: dict[object, int] = {}
        self._user_numbers: dict[str, int] = {}
        self._ready = [job for job in self.jobs.values() if not job.held]
        self._table = self._columns(self._ready)
        self._has_removed = False

    def _index(self, job_id: JobId) -> int:
        return bisect_left(self._ready, job_id, key=_id_of)

    def _columns(self, jobs: Iterable[Job]) -> Floats:
        families, users = self._family_numbers, self._user_numbers
        restricted, top_speed = self._fleet.restricted, self._fleet.top_speed
        values: list[float] = []
        for job in jobs:
            request = job.request
            user = job.user if restricted and not job.admin else None
            family = family_of(request, user, job.avoid, job.user in self._owners and job.user)
            values += (
                job.submitted_s,
                ready_s(job),
                job.priority,
                users.setdefault(job.user, len(users)),
                card_seconds(job),
                families.setdefault(family, len(families)),
                longest_run_s(job, top_speed),
                time_to_leave_s(job),
            )
            values += sizes_of(request)
        return np.fromiter(values, float, len(values)).reshape(-1, _ROWS).T.copy()

    def _current_table(self) -> Floats:
        """Return the table, after applying the calls of `add` and `remove` to it."""
        if added := self._ready[self._table.shape[1] :]:
            self._table = np.concatenate([self._table, self._columns(added)], axis=1)
        if self._has_removed:
            jobs, self._has_removed = self.jobs, False
            kept = [at for at, job in enumerate(self._ready) if jobs.get(job.id) is job]
            self._table, self._ready = self._table.take(kept, axis=1), [self._ready[at] for at in kept]
        return self._table


def _running_totals(work: Floats, users: Ints, order: Ints) -> Floats:
    """Add up each job's work and that of its user's earlier jobs. `order` groups the jobs by user."""
    sums = np.concatenate([[0], work[order].cumsum()])
    totals = np.empty(len(work))
    totals[order] = sums[1:] - sums[users[order].searchsorted(users[order])]
    return totals
