"""One pass over the queue, as run by the live planner, the forecast and the simulator."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from . import due_bookings
from .backfill import BackfillReservations
from .calendar import Outlook
from .cluster import Cluster
from .eviction import notice_s, planned_evictions
from .matching import Constraints, FailedFits
from .model import Job, JobId, Request, Running
from .node_arrays import Flags, Floats, Ints
from .ordering import ageing_periods
from .placement import Choice
from .preemption import PreemptionPlan, Preemptor
from .quotas import QuotaUsage
from .results import Eviction

_MOST_PREEMPTORS = 16
_MOST_RESERVED = 16
_MOST_FAILURES_OF_OWNER = 16


class Started(NamedTuple):
    """A job that a pass is about to start, with the choice that placed it."""

    run: Running
    choice: Choice | None
    """None for a booking, whose place was chosen earlier."""
    room: Floats
    """The room that it chose from. Valid only until the pass goes on."""


class Cycle:
    """Takes jobs in queue order, and starts each if it fits; else preempts for it; else reserves for it.

    Bookings that are due go first, and then owners' jobs on their own nodes.
    """

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self.settings = cluster.fleet.settings
        self.order = cluster.queue.ordered(cluster.usage, now)
        self.reservations = BackfillReservations(cluster.capacity, now)
        self.obstacles = due_bookings.review(cluster, now)
        """By booking, what may make it late."""
        self.over_quota: dict[JobId, str] = {}
        self.reserved: dict[JobId, Ints] = {}
        self.preemptions: dict[JobId, PreemptionPlan] = {}
        self.reached = 0
        """How many jobs of `order` the pass has dealt with."""
        self.fit_checks = 0
        """How many sets of constraints it has tried on the whole fleet, which is most of its cost."""
        self._preemptors = 0
        self._owners_failed: set[Constraints] = set()
        self._full, self._too_large = FailedFits(), FailedFits()
        self._longest_s: dict[Constraints, float] = {}

    @cached_property
    def outlook(self) -> Outlook:
        """Return what is off limits. Like `quota_usage`, it must not be read before bookings have started."""
        return Outlook(self.cluster.calendar, self.now)

    @cached_property
    def quota_usage(self) -> QuotaUsage:
        cluster = self.cluster
        return QuotaUsage(cluster.accounts, cluster.capacity.runs, cluster.calendar, self.now)

    def starts(self) -> Iterator[Started]:
        """Run the pass, yielding each job that starts just before its room is taken."""
        cluster, accounts, owners = self.cluster, self.cluster.accounts, self.cluster.calendar.owners
        for run, booked in due_bookings.due(cluster, self.now):
            yield Started(run, None, cluster.capacity.room)
            cluster.capacity.add(run, booked.columns, booked.charges)
            cluster.queue.remove(run.job.id)
            cluster.calendar = cluster.calendar.replacing(run.job.id, None)
        if owners:
            yield from self._starts_of_owners()
        for at, job, run_s in self.order.walk(accounts.limit if accounts else None):
            self.reached = at
            if owners and (job.id not in cluster.queue.jobs or job.id in self.preemptions):
                continue
            if (constraints := self._within_quota(job)) is None:
                continue
            longest_s = self._backfill_s(constraints)
            if longest_s > 0 and run_s <= longest_s and (started := self._place(job, constraints)):
                yield started
                self._record_start(started)
            elif (
                not job.size_pending
                and not self._take_back(job, constraints)
                and not self._preempt(job, constraints)
                and not self._reserve(job, constraints)
                and not accounts.limit(job)
            ):
                least = self._smallest_failing(at, constraints) if job.user not in owners else job.request
                longest_s = longest_s if longest_s > 0 else -1
                self.order.skip_like(at, least, longest_s, self.outlook.no_better_above_s(job))
        self.reached = len(self.order)

    def evictions(self) -> tuple[list[Eviction], float | None]:
        """After the pass, return the jobs to stop for bookings and owners, and when to look again."""
        cluster, now = self.cluster, self.now
        if not cluster.calendar:
            return [], None
        planned = list(planned_evictions(cluster, self.outlook, now))
        victims = {victim for preemption in self.preemptions.values() for victim in preemption.victims}
        due = {
            (one.job_id, one.node): one for at_s, one in planned if at_s <= now and one.job_id not in victims
        }
        notice = notice_s(cluster)
        times = [*cluster.calendar.changes_s(now), *(at_s - notice for at_s in cluster.calendar.starts_s)]
        later = (at_s for at_s in (*times, *(at_s for at_s, _ in planned)) if at_s > now)
        return [due[key] for key in sorted(due)], min(later, default=None)

    def constraints(self, job: Job) -> Constraints:
        """Return the job's constraints at this point of the pass."""
        most_part = self.quota_usage.most_part(job) if self.cluster.accounts.limit(job) else 1.0
        return self.cluster.constraints(job, most_part, self.outlook.for_job(job))

    def _own_nodes(self, user: str) -> Flags:
        return self.cluster.fleet.named(self.cluster.calendar.nodes_of(user))

    def _starts_of_owners(self) -> Iterator[Started]:
        """Give owners' jobs their own nodes before a borrower can take the room."""
        cluster, room = self.cluster, self.cluster.capacity.room
        failed: dict[str, set[Constraints]] = {owner: set() for owner in cluster.calendar.owners}
        for job in self.order:
            if job.user not in failed or len(failed[job.user]) >= _MOST_FAILURES_OF_OWNER:
                continue
            if cluster.accounts.limit(job) and self.quota_usage.refusal(job, overdue=False):
                continue
            if (constraints := self.constraints(job)) in failed[job.user]:
                continue
            matcher, own = cluster.matcher(constraints), self._own_nodes(job.user)
            allowed = self.reservations.lasting_room()
            if choice := cluster.placer.choose(matcher, allowed, own & matcher.eligible):
                started = Started(Running(job, choice.allocations(), self.now), choice, allowed)
                yield started
                self._record_start(started)
            elif not job.size_pending and (
                (matcher.fits(room) and not self._preemptor.is_freeing(own))
                or not self._take_back(job, constraints)
            ):
                failed[job.user].add(constraints)

    def _take_back(self, job: Job, constraints: Constraints) -> bool:
        """Plan to stop borrowers on the user's own nodes for the job, and return whether that is enough."""
        if job.user not in self.cluster.calendar.owners:
            return False
        if (key := constraints._replace(user=job.user)) in self._owners_failed:
            return False
        own = self._own_nodes(job.user)
        if preemption := self._preemptor.plan_for_owner(job, self.cluster.matcher(constraints), own):
            self.preemptions[job.id] = preemption
            self.quota_usage.reserve(job)
        else:
            self._owners_failed.add(key)
        return preemption is not None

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
        if self.cluster.accounts.limit(job):
            overdue = not job.size_pending and ageing_periods(job, self.now, self.settings) > 0
            if refusal := self.quota_usage.refusal(job, overdue):
                self.over_quota[job.id] = refusal
                return None
        return self.constraints(job)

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
        choice = None
        if (risky := self.outlook.undisturbed(job)) is not constraints.off_limits:
            choice = self.cluster.placer.choose(
                self.cluster.matcher(constraints._replace(off_limits=risky)), room
            )
        choice = choice or self.cluster.placer.choose(matcher, room)
        if choice is None:
            del self._longest_s[constraints]
            return None
        return Started(Running(job, choice.allocations(), self.now), choice, room)

    def _record_start(self, started: Started) -> None:
        run, choice = started.run, started.choice
        assert choice
        columns, charges = choice.columns, choice.charges
        self.reservations.note_start(run.job, choice.matcher, columns, charges)
        if self.cluster.accounts:
            self.quota_usage.add(run)
        self.cluster.capacity.add(run, columns, charges)
        self.cluster.queue.remove(run.job.id)

    @cached_property
    def _preemptor(self) -> Preemptor:
        capacity, calendar = self.cluster.capacity, self.cluster.calendar
        at_home = [
            job_id
            for job_id, run in (capacity.runs.items() if calendar.owners else ())
            if any(part.node in calendar.nodes_of(run.job.user) for part in run.allocations)
        ]
        return Preemptor(capacity, self.reservations, self.now, at_home)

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
