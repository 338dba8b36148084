"""One pass over the queue, as run by the live planner, the forecast and the simulator."""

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
    """A job that a pass is about to start, with the choice that placed it."""

    run: Running
    choice: Choice
    room: Floats
    """The room that it chose from. Valid only until the pass goes on."""


class Cycle:
    """Takes jobs in queue order, and starts each if it fits; else preempts for it; else reserves for it."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self.settings = cluster.fleet.settings
        self.order = cluster.queue.ordered(cluster.usage, now)
        self.reservations = BackfillReservations(cluster.capacity, now)
        self.quota_usage = QuotaUsage(cluster.fleet, cluster.quotas, cluster.capacity.runs)
        self.over_quota: dict[JobId, str] = {}
        self.reserved: dict[JobId, Ints] = {}
        self.preemptions: dict[JobId, PreemptionPlan] = {}
        self.reached = 0
        """How many jobs of `order` the pass has dealt with."""
        self.fit_checks = 0
        """How many sets of constraints it has tried on the whole fleet, which is most of its cost."""
        self._preemptors = 0
        self._full, self._too_large = FailedFits(), FailedFits()
        self._longest_s: dict[Constraints, float] = {}

    def starts(self) -> Iterator[Started]:
        """Run the pass, yielding each job that starts just before its room is taken."""
        quotas = self.quota_usage.quotas
        for at, job, run_s in self.order.walk(quotas):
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
                self.order.skip_like(
                    at, self._smallest_failing(at, constraints), longest_s if longest_s > 0 else -1
                )
        self.reached = len(self.order)

    def _smallest_failing(self, at: int, constraints: Constraints) -> Request:
        """Return a request, no larger than the one that failed at `at`, that would fail for any later job.

        Where cards or CPUs alone rule out starting, preempting and reserving, the result asks for no RAM.
        """
        matcher, reservations = self.cluster.matcher(constraints), self.reservations
        room = self._preemptor.most_room(int(self.order.top_priority[at]))
        most_cpu = matcher.most_cpu(room, matcher.eligible)
        if not reservations.exhausted and len(self.reserved) < _MOST_RESERVED:
            among = matcher.eligible & reservations.reservable
            most_cpu = max(most_cpu, matcher.most_cpu(self.cluster.capacity.empty, among))
        if most_cpu >= matcher.cpu:
            return constraints.request
        return replace(constraints.request, cpus=max(most_cpu + 1, 0) / 1000, ram_mb=0)

    def _within_quota(self, job: Job) -> Constraints | None:
        """Return the job's constraints under its quota, or record the refusal and return None."""
        if refusal := self.quota_usage.refusal(job, ageing_periods(job, self.now, self.settings) > 0):
            self.over_quota[job.id] = refusal
            return None
        return self.cluster.constraints(job, self.quota_usage.most_part(job))

    def _backfill_s(self, constraints: Constraints) -> float:
        """Return how long a job may run and still find room: 0 or less if there is none.

        Room only shrinks during a pass, so an earlier answer for the same constraints is an upper bound.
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
        """Plan a preemption for the job, and return whether there is one."""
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
        """Reserve nodes for the job, and return whether it got any."""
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
