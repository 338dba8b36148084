"""The order of the queue: priority with ageing, then fair share between users."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import attrgetter

import numpy as np

from .demand import family_of, sizes_of
from .fleet import Fleet, Floats, Ints
from .ledger import UNKNOWN_RUN_S, longest_run_s
from .model import Job, JobId, Request, Settings
from .usage import cards_held

# Loads below what the whole fleet does in this time make little difference to the handicap.
_SMALL_LOAD_S = 60.0
# Waiting counts half for a user who has lately had this much of the fleet.
_WELL_SERVED = 0.5

_SUBMITTED, _READY, _PRIORITY, _USER, _WORK, _FAMILY, _LONGEST, _FIRST_SIZE = range(8)
_COLUMNS = _FIRST_SIZE + 4


def ready_s(job: Job) -> float:
    return job.submitted_s if job.queued_s is None else job.queued_s


def ages_waited(job: Job, now: float, settings: Settings) -> int:
    """How many whole ageing periods the job has waited. From the first on, it is *overdue*."""
    return int(max(now - ready_s(job), 0) // settings.ageing_s)


def aged_priority(job: Job, now: float, settings: Settings) -> int:
    return job.priority + settings.ageing_points * ages_waited(job, now, settings)


def card_seconds(job: Job) -> float:
    """The work that the job is expected to be."""
    run_s = job.estimate.p50_s if job.estimate else job.time_limit_s or UNKNOWN_RUN_S
    return cards_held(job.request) * run_s


class Line:
    """The ready jobs in order. Most of a long queue is no easier to start than a job that has just failed
    to, and a pass skips those unseen.
    """

    def __init__(self, jobs: list[Job], table: Floats) -> None:
        self.jobs, self._table = jobs, table
        self._may_skip = np.ones(len(jobs), dtype=bool)
        self._skipped = np.zeros(len(jobs) + 1, dtype=bool)

    def walk(self, projects: Collection[str]) -> Iterator[tuple[int, Job, float]]:
        """Each job's place, and its `longest_run_s` on the fastest card. No job of `projects` is skipped."""
        if projects:
            self._may_skip[:] = [job.project not in projects for job in self.jobs]
        at = 0
        while (at := at + int(self._skipped[at:].argmin())) < len(self.jobs):
            yield at, self.jobs[at], float(self._table[_LONGEST, at])
            at += 1

    def skip_like(self, at: int, least: Request, longest_s: float) -> None:
        """Skip this job's family from size `least` up, if of no higher priority and over `longest_s` long."""
        table = self._table
        like = (table[_FAMILY] == table[_FAMILY, at]) & (table[_PRIORITY] <= table[_PRIORITY, at])
        like &= (table[_FIRST_SIZE:] >= np.array(sizes_of(least))[:, None]).all(axis=0) & self._may_skip
        self._skipped[:-1] |= like & (table[_LONGEST] > longest_s)


class Queue:
    """The queued jobs. Those that are not held also have a column in a table, for sorting at every pass."""

    def __init__(self, fleet: Fleet, jobs: Iterable[Job]) -> None:
        self._fleet = fleet
        self.jobs: dict[JobId, Job] = {}
        self._family_numbers: dict[object, int] = {}
        self._user_numbers: dict[str, int] = {}
        self._ready: list[Job] = []
        self._table: Floats = np.empty((0, _COLUMNS))
        self._added: list[float] = []
        self.add(*sorted(jobs, key=attrgetter("id")))

    def copy(self) -> "Queue":
        twin = copy.copy(self)
        twin.jobs, twin._ready, twin._added = self.jobs.copy(), self._ready.copy(), self._added.copy()
        return twin

    def add(self, *jobs: Job) -> None:
        """Add jobs, or replace held ones. Every plan reads the whole queue through here, so it is lean."""
        families, users = self._family_numbers, self._user_numbers
        restricted, top_speed, added = self._fleet.restricted, self._fleet.top_speed, self._added
        self.jobs.update({job.id: job for job in jobs})
        ready = [job for job in jobs if not job.held]
        self._ready += ready
        for job in ready:
            request = job.request
            family = family_of(request, job.user if restricted and not job.admin else None, job.avoid)
            added += (
                job.submitted_s,
                ready_s(job),
                job.priority,
                users.setdefault(job.user, len(users)),
                card_seconds(job),
                families.setdefault(family, len(families)),
                longest_run_s(job, top_speed),
            )
            added += sizes_of(request)

    def users(self) -> set[str]:
        return {job.user for job in self.jobs.values()}

    def line(self, usage: Mapping[str, float], now: float) -> Line:
        """Highest aged priority first; among equals, the longest wait less the user's handicap.

        The handicap grows with the user's past usage and with the work that they have queued up to and
        including this job. So users take turns, each user's jobs keep their order, and short work goes
        first. Waiting counts for less while a user has much of the fleet, or a week-long sweep would age
        its way past everyone else.
        """
        settings, table = self._fleet.settings, self._tidy().T
        cards = max(self._fleet.card_count, 1)
        users = table[_USER].astype(np.intp)
        past = np.array([usage.get(name, 0.0) for name in self._user_numbers])[users]
        served = np.minimum(past / (cards * settings.half_life_s / np.log(2)), 1)
        pace = 1 / (1 + (served / _WELL_SERVED) ** 4)
        ages = np.maximum(now - table[_READY], 0) * pace // settings.ageing_s
        rank = -table[_PRIORITY] - settings.ageing_points * ages
        load = past + _running_totals(table[_WORK], users, np.lexsort((table[_SUBMITTED], rank, users)))
        handicap_s = settings.fair_share_s * np.log2(1 + load / (cards * _SMALL_LOAD_S))
        order = np.lexsort((handicap_s.round(3) - (now - table[_SUBMITTED]) * pace, rank))
        jobs = [self._ready[at] for at in order.tolist()]
        return Line(jobs, table.take(order, axis=1))

    def _tidy(self) -> Floats:
        """Take in the jobs added, and drop those that have left `jobs`."""
        if self._added:
            added = np.fromiter(self._added, float, len(self._added)).reshape(-1, _COLUMNS)
            self._table = np.concatenate([self._table, added])
            self._added = []
        jobs = self.jobs
        kept = [at for at, job in enumerate(self._ready) if jobs.get(job.id) is job]
        if len(kept) < len(self._ready):
            self._table, self._ready = self._table[kept], [self._ready[at] for at in kept]
        return self._table


def _running_totals(work: Floats, users: Ints, order: Ints) -> Floats:
    """Each job's work plus that of its user's jobs before it. `order` keeps each user's jobs together."""
    sums = np.concatenate([[0], work[order].cumsum()])
    totals = np.empty(len(work))
    totals[order] = sums[1:] - sums[users[order].searchsorted(users[order])]
    return totals
