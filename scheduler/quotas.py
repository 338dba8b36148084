"""Quotas of projects and limits of people: what each holds and has booked, and whether a job may start."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from .calendar import Calendar
from .explain.format import count, listed, size
from .matching import card_fit, part_of_card
from .model import Allocation, Booking, Job, JobId, Quota, Request, Running, Snapshot
from .node_arrays import NodeArrays
from .off_limits import peak, time_to_leave_s

OVER_LIMIT = "an admin can raise it."
"""How the reason ends for a job that is over a limit all by itself."""
_TOLERANCE = 1e-9
_CARDS, _CPUS, _RAM, _JOBS = range(4)
_ONE_COLUMN = np.zeros(1, dtype=np.intp)
Held = tuple[float, ...]
"""Cards, CPUs, RAM and jobs."""
NOTHING: Held = (0.0,) * 4


class Account(NamedTuple):
    """A person or a project that has a limit."""

    name: str
    is_user: bool
    quota: Quota

    @property
    def limits(self) -> tuple[float | None, ...]:
        return self.quota.gpus, self.quota.cpus, self.quota.ram_mb, self.quota.jobs

    @property
    def title(self) -> str:
        return f"the limit of {self.name}" if self.is_user else f"the quota of project {self.name}"

    def exceeded(self, held: Held, need: Held) -> list[int]:
        """List the resources of which `need` on top of `held` is too much."""
        return [
            at
            for at, limit in enumerate(self.limits)
            if limit is not None and need[at] and held[at] + need[at] > limit + _TOLERANCE
        ]

    def in_words(self, resource: int) -> str:
        return _amount(resource, self.limits[resource] or 0)


class Accounts:
    """Finds the accounts that a job counts against."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._users = {name: (Account(name, True, quota),) for name, quota in snapshot.user_quotas.items()}
        own = {name: (Account(name, False, quota),) for name, quota in snapshot.quotas.items()}
        self._projects = own | {name: own[of] for name, of in snapshot.draws_on.items() if of in own}

    def __bool__(self) -> bool:
        return bool(self._users or self._projects)

    def limit(self, job: Job) -> bool:
        return job.project in self._projects or job.user in self._users

    def of(self, job: Job) -> tuple[Account, ...]:
        return self._users.get(job.user, ()) + self._projects.get(job.project, ())


def total(amounts: Iterable[Held]) -> Held:
    return tuple(map(sum, zip(NOTHING, *amounts, strict=True)))


def held_in(fleet: NodeArrays, allocations: Iterable[Allocation]) -> Held:
    """Return what a job with these allocations holds. A share counts as its part of the card."""
    cards = cpus = ram_mb = 0.0
    for part in allocations:
        cpus, ram_mb, column = cpus + part.cpus, ram_mb + part.ram_mb, fleet.column.get(part.node)
        for use in part.cards:
            at = None if use.whole or column is None else fleet.position(column, use.index)
            cards += 1 if at is None else min(1.0, use.reserved_mb / max(float(fleet.usable[at, column]), 1))
    return cards, cpus, ram_mb, 1


def most_booked(fleet: NodeArrays, bookings: Iterable[Booking]) -> Held:
    """Return the most that these bookings, in order of start, hold at one moment."""
    charged = ((one, _ONE_COLUMN, np.array(held_in(fleet, one.allocations))[:, None]) for one in bookings)
    return tuple(peak((len(NOTHING), 1), charged)[:, 0].tolist())


class QuotaUsage:
    """What each account holds during one pass."""

    def __init__(
        self, accounts: Accounts, runs: Mapping[JobId, Running], calendar: Calendar, now: float
    ) -> None:
        self._fleet, self.accounts, self._now = calendar.fleet, accounts, now
        self._held: dict[Account, Held] = defaultdict(lambda: NOTHING)
        self._needs: dict[Request, Held] = {}
        self._refusals: dict[tuple[Account, Request, int], tuple[str, bool]] = {}
        self._kept_for: dict[Account, JobId] = {}
        self._bookings: dict[Account, list[Booking]] = defaultdict(list)
        self._booked: dict[tuple[Account, int], Held] = {}
        if accounts:
            # Sorted, since the rounding of a sum depends on its order.
            for job_id in sorted(job_id for job_id, run in runs.items() if accounts.limit(run.job)):
                self.add(runs[job_id])
            for booked in calendar.booked.values():
                for account in accounts.of(booked.booking.job):
                    self._bookings[account].append(booked.booking)

    def add(self, run: Running) -> None:
        if self.accounts.limit(run.job):
            self._take(run.job, held_in(self._fleet, run.allocations))

    def reserve(self, job: Job) -> None:
        """Count a job that room is being kept or made for, so that its quota is there when the room is."""
        if self.accounts.limit(job):
            self._take(job, self._need(job.request))

    def _take(self, job: Job, amounts: Held) -> None:
        self._refusals.clear()
        for account in self.accounts.of(job):
            self._held[account] = total([self._held[account], amounts])

    def refusal(self, job: Job, overdue: bool) -> str:
        """Say why a limit stops this job now, or "". The first overdue job that it stops goes next."""
        for account in self.accounts.of(job):
            if account in self._kept_for:
                return f"Job {self._kept_for[account]} has waited long for {account.title}, and goes first."
            key = (account, job.request, self._bookings_met(account, job))
            if key not in self._refusals:
                self._refusals[key] = self._check(*key)
            refusal, passing = self._refusals[key]
            if passing and overdue:
                self._kept_for[account] = job.id
            if refusal:
                borrowed = not account.is_user and account.name != job.project
                return f"Project {job.project} draws on {account.title}. " * borrowed + refusal
        return ""

    def most_part(self, job: Job) -> float:
        """Return the largest part of each of its cards that the job may take."""
        most, cards = 1.0, job.request.gpus * job.request.nodes
        for account in self.accounts.of(job) if cards else ():
            if (limit := account.quota.gpus) is not None:
                booked = self._most_booked(account, self._bookings_met(account, job))
                most = min(most, (limit - self._held[account][_CARDS] - booked[_CARDS]) / cards + _TOLERANCE)
        return most

    def _bookings_met(self, account: Account, job: Job) -> int:
        """Count the account's bookings that begin before the job is sure to be gone."""
        if not (bookings := self._bookings.get(account)):
            return 0
        return bisect_left(bookings, self._now + time_to_leave_s(job), key=lambda one: one.start_s)

    def _most_booked(self, account: Account, met: int) -> Held:
        if met and (account, met) not in self._booked:
            self._booked[account, met] = most_booked(self._fleet, self._bookings[account][:met])
        return self._booked.get((account, met), NOTHING)

    def _check(self, account: Account, request: Request, met: int) -> tuple[str, bool]:
        """Return the refusal, and whether it will lift once the account's running jobs end."""
        need, held, booked = self._need(request), self._held[account], self._most_booked(account, met)
        if never := account.exceeded(NOTHING, need):
            allowed = f"{account.title} is {account.in_words(never[0])}"
            return (
                f"It needs {_amount(never[0], need[never[0]])}, but {allowed}; {OVER_LIMIT}",
                False,
            )
        if over := account.exceeded(held, need):
            at, limit = over[0], account.in_words(over[0])
            who = account.name if account.is_user else f"Project {account.name}"
            whose = "a personal limit" if account.is_user else "its quota"
            left = _amount(at, max((account.limits[at] or 0) - held[at], 0))
            said = f"{who} has {left} left of {whose} of {limit}, and this job needs {_amount(at, need[at])}."
            said = f"{who} is at {whose} of {limit} at once." if at == _JOBS else said
            return said, not account.exceeded(booked, need)
        if over := account.exceeded(total([held, booked]), need):
            which = listed([str(one.job.id) for one in self._bookings[account][:met]])
            return (
                f"Beside booking {which}, it would pass {account.title}, {account.in_words(over[0])}. It may "
                "start if it is preemptible, or has a time limit that ends before then."
            ), False
        return "", False

    def _need(self, request: Request) -> Held:
        if request not in self._needs:
            self._needs[request] = least_need(self._fleet, request)
        return self._needs[request]


def least_need(fleet: NodeArrays, request: Request) -> Held:
    """Return what a request holds on the cards of which it takes the smallest part."""
    part, nodes = min(part_of_card(card_fit(request, kind)[0], kind) for kind in fleet.kinds), request.nodes
    return nodes * request.gpus * part, nodes * request.cpus, nodes * request.ram_mb, 1


def _amount(resource: int, amount: float) -> str:
    return (
        f"{size(amount)} of RAM" if resource == _RAM else count(amount, ("card", "CPU", "", "job")[resource])
    )
