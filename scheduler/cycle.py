"""One pass over the queue. The live planner, the forecast and the simulator all run this."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from .backfill import BackfillReservations
from .cluster import Cluster
from .matching import Constraints, FailedFits
from .model import Job, JobId, Request, Running
from .node_arrays import Floats, Ints
from .ordering import ageing_periods
from .placement import Choice
from .preemption import PreemptionPlan, Preemptor
from .quotas import QuotaUsage

_MOST_PREEMPTORS = 16
_MOST_RESERVED = 16


class Started(NamedTuple):
    run: Running
    choice: Choice
    room: Floats
    """The room that it chose from. Valid only until the pass goes on."""


class Cycle:
    """Takes jobs in queue order: start it if it fits; else preempt for it; else reserve for it."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self.settings = cluster.fleet.settings
        self._ordered = cluster.queue.ordered(cluster.usage, now)
        self.order = self._ordered.jobs
        self.reservations = BackfillReservations(cluster.capacity, now)
        self.quota_usage = QuotaUsage(cluster.fleet, cluster.quotas, cluster.capacity.runs)
        self.over_quota: dict[JobId, str] = {}
        self.reserved: dict[JobId, Ints] = {}
        self.preemptions: dict[JobId, PreemptionPlan] = {}
        self.reached = 0
        """How many jobs of `order` the pass has dealt with."""
        self.fit_checks = 0
        """How many asks it has tried on the whole fleet, which is most of its cost."""
        self._preemptors = 0
        self._full, self._too_large = FailedFits(), FailedFits()
        self._longest_s: dict[Constraints, float] = {}

    def starts(self) -> Iterator[Started]:
        """Run the pass, yielding each job just before it is entered in the ledger."""
        quotas = self.quota_usage.quotas
        for at, job, run_s in self._ordered.walk(quotas):
            self.reached = at
            constraints = self._within_quota(job) if job.project in quotas else self.cluster.constraints(job)
            if constraints is None:
                continue
            longest_s = self._backfill_s(constraints)
            if longest_s > 0 and run_s <= longest_s and (started := self._place(job, constraints)):
                yield started
                self._record_start(started)
            elif (
                not self._preempt(job, constraints)
                and not self._reserve(job, constraints)
                and job.project not in quotas
            ):
                self._ordered.skip_like(
                    at, self._smallest_failing(job, constraints), longest_s if longest_s > 0 else -1
                )
        self.reached = len(self.order)

    def _smallest_failing(self, job: Job, constraints: Constraints) -> Request:
        """A job that lacks cards, and may not preempt or reserve, would fail with no CPUs or RAM at all."""
        if self.reservations.exhausted and job.priority <= self._preemptor.lowest:
            cards = self.cluster.matcher(constraints).fitting_cards(self.cluster.capacity.room).sum(axis=0)
            if (cards >= job.request.gpus).sum() < job.request.nodes:
                return replace(job.request, cpus=0, ram_mb=0)
        return job.request

    def _within_quota(self, job: Job) -> Constraints | None:
        if refusal := self.quota_usage.refusal(job, ageing_periods(job, self.now, self.settings) > 0):
            self.over_quota[job.id] = refusal
            return None
        return self.cluster.constraints(job, self.quota_usage.most_part(job))

    def _backfill_s(self, constraints: Constraints) -> float:
        """How long a job may run and still find room: no more than 0 if there is none.

        Room only shrinks during a pass, so what an ask found earlier bounds what it can find now.
        """
        if self._full.covers(constraints):
            return 0.0
        longest_s = self._longest_s.get(constraints)
        if longest_s is None:
            self.fit_checks += 1
            longest_s = self._longest_s[constraints] = self.reservations.longest_backfill_s(
                self.cluster.matcher(constraints)
            )
            if longest_s <= 0:
                self._full.add(constraints)
        return longest_s

    def _place(self, job: Job, constraints: Constraints) -> Started | None:
        matcher = self.cluster.matcher(constraints)
        room = self.reservations.room_for(job, matcher)
        choice = self.cluster.placer.choose(matcher, room)
        if choice is None:
            del self._longest_s[constraints]
            return None
        return Started(Running(job, choice.allocations(), self.now), choice, room)

    def _record_start(self, started: Started) -> None:
        run, choice = started.run, started.choice
        columns, charges = choice.columns, choice.charges
        self.reservations.note_start(run.job, choice.matcher, columns, charges)
        self.cluster.capacity.add(run, columns, charges)
        self.quota_usage.add(run)
        self.cluster.queue.remove(run.job.id)

    @cached_property
    def _preemptor(self) -> Preemptor:
        return Preemptor(self.cluster.capacity, self.reservations, self.now)

    def _preempt(self, job: Job, constraints: Constraints) -> bool:
        preemptor = self._preemptor
        if job.priority <= preemptor.lowest or self._preemptors >= _MOST_PREEMPTORS:
            return False
        if preemptor.known_to_fail(job.priority, constraints):
            return False
        preemption = preemptor.plan_for(job, self.cluster.matcher(constraints))
        if preemption is None:
            return False
        self.preemptions[job.id] = preemption
        self._preemptors += bool(preemption.victims)
        self.quota_usage.reserve(job)
        return True

    def _reserve(self, job: Job, constraints: Constraints) -> bool:
        if (
            self.reservations.exhausted
            or len(self.reserved) >= _MOST_RESERVED
            or self._too_large.covers(constraints)
        ):
            return False
        self.fit_checks += 1
        periods = ageing_periods(job, self.now, self.settings)
        columns = self.reservations.reserve(job, self.cluster.matcher(constraints), periods)
        if columns is None:
            self._too_large.add(constraints)
        else:
            self.reserved[job.id] = columns
            self.quota_usage.reserve(job)
        return columns is not None
