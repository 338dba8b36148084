"""The queued jobs, for the scheduler. Each is read once, and again only after an event of its own."""

import contextlib
from dataclasses import dataclass, replace
from datetime import datetime
from weakref import WeakValueDictionary

import scheduler
from fleet.accounts.models import User
from fleet.cluster import to_scheduler
from fleet.core import sql
from fleet.jobs.kind import JobKind
from fleet.jobs.models import Job
from fleet.jobs.sharing import Sharing
from fleet.lifecycle import retry_policy
from fleet.planning import sweep_limits
from fleet.planning.event_cursor import EventCursor
from fleet.planning.run_history import RunHistory
from fleet.planning.shared_base import grouping
from gpufleet.states import JobState

JOB_MIX = 300
_READ_AT_ONCE = 500
_SUCCEEDED: tuple[JobState, ...] = (JobState.SUCCEEDED,)
_ENDED = (*_SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
_NOT_QUEUED = ("placed", "started", "stopping", *_ENDED)
_Condition = tuple[tuple[int, ...], tuple[JobState, ...]]
"""Jobs, and the states that each must reach one of."""
_Nodes = tuple[scheduler.Node, ...]


@dataclass
class Known:
    work: scheduler.Work
    job: scheduler.Job
    handler: JobKind
    avoid: dict[str, float]
    member: Sharing | None
    paused: bool
    sweep_id: int | None
    waits_for: set[int]
    """Its parents that have yet to succeed. Jobs with the same parents share this set."""
    waits_for_end_of: set[int]
    start_at: datetime | None
    booking: scheduler.Booking | None = None
    estimated_after: int = -1
    awaits_estimate: bool = False
    """Whether its memory estimate has yet to come."""
    leaves_size_open: bool = False


class Queued:
    def __init__(self, history: RunHistory) -> None:
        self.known: dict[int, Known] = {}
        self.invalid: dict[int, str] = {}
        """By job, why its stored settings can't be used. The planner fails these."""
        self.recent: dict[int, scheduler.Request] = {}
        """The requests of the latest submissions."""
        self._history, self.cursor = history, EventCursor()
        self._unmet: WeakValueDictionary[_Condition, set[int]] = WeakValueDictionary()

    def jobs(self, nodes: _Nodes, now_s: float, re_estimate: int) -> list[scheduler.Job]:
        self._estimate(nodes, now_s, re_estimate)
        admins = set(sql.column(User, "username", is_superuser=True))
        jobs = {pk: _as_of(known, admins, now_s) for pk, known in self.known.items()}
        for pk in [pk for pk, known in self.known.items() if known.awaits_estimate]:
            jobs[pk] = _before_its_estimate(jobs[pk], self.known[pk], nodes)
        sweep_of = {pk: known.sweep_id for pk, known in self.known.items() if known.sweep_id}
        return list(sweep_limits.applied(jobs, sweep_of, nodes).values())

    def bookings(self, now_s: float) -> tuple[scheduler.Booking, ...]:
        return tuple(
            replace(known.booking, job=replace(known.job, avoid=retry_policy.avoided(known.avoid, now_s)))
            for known in self.known.values()
            if known.booking and not known.paused
        )

    def catch_up(self) -> None:
        with self.cursor.new_events() as events:
            if events is None:
                self._unmet.clear()
                changed = list({*self.known, *self.invalid, *sql.column(Job, "pk", state=JobState.QUEUED)})
                for pk, request in Job.objects.order_by("-pk").values_list("pk", "request")[:JOB_MIX]:
                    with contextlib.suppress(KeyError, TypeError):
                        self.recent[pk] = to_scheduler.read_request(request)
            else:
                # A job that has left the queue comes back only with a later event, so it need not be read.
                last_kinds = dict(events)
                changed = [pk for pk, kind in last_kinds.items() if kind not in _NOT_QUEUED]
                for pk in last_kinds.keys() - changed:
                    self._forget(pk)
                if ended := [(pk, kind) for pk, kind in events if kind in _ENDED]:
                    reached = {one: {pk for pk, kind in ended if kind in one} for one in (_SUCCEEDED, _ENDED)}
                    for (_, states), unmet in list(self._unmet.items()):
                        unmet -= reached[states]
            for at in range(0, len(changed), _READ_AT_ONCE):
                self._read(changed[at : at + _READ_AT_ONCE])
            if changed:
                self.recent |= {pk: self.known[pk].work.request for pk in changed if pk in self.known}
                self.recent = dict(sorted(self.recent.items())[-JOB_MIX:])

    def _forget(self, job_id: int) -> None:
        self.known.pop(job_id, None)
        self.invalid.pop(job_id, None)

    def _read(self, ids: list[int]) -> None:
        jobs = sql.select(Job, "owner", pk=ids, state=JobState.QUEUED)
        for pk in ids:
            self._forget(pk)
        for job in jobs:
            spec = job.parsed
            waits = self._yet_to(spec.after, _SUCCEEDED), self._yet_to(spec.after_any, _ENDED), spec.start_at
            try:
                work, handler = to_scheduler.work_of(job), job.handler
                queued, sharing = to_scheduler.job_of(job, work), handler.sharing(job)
                known = Known(work, queued, handler, job.avoid, sharing, job.paused, job.sweep_id, *waits)
                if job.estimate_id and not job.memory:
                    known.awaits_estimate, known.leaves_size_open = True, handler.leaves_size_open(job)
                if spec.start_at and spec.booked_until:
                    known.booking = to_scheduler.booking_of(queued, spec.start_at, job.booking)
            except (KeyError, TypeError, ValueError) as error:
                job.spec_problem = f"Its stored request can't be read ({error!r:.200}). Submit it again."
            if job.spec_problem:
                self.invalid[job.pk] = job.spec_problem
            else:
                self.known[job.pk] = known

    def _yet_to(self, ids: list[int], states: tuple[JobState, ...]) -> set[int]:
        if (unmet := self._unmet.get(condition := (tuple(ids), states))) is None:
            unmet = self._unmet[condition] = set(ids) - set(sql.column(Job, "pk", pk=ids, state=states))
        return unmet

    def _estimate(self, nodes: _Nodes, now_s: float, re_estimate: int) -> None:
        """Estimate the run times of new jobs, and again those of up to `re_estimate` distinct older ones."""
        ended = self._history.ended
        due = ended if re_estimate else 0
        stale = [known for known in self.known.values() if known.estimated_after < due]
        if not stale:
            return
        stale.sort(key=lambda known: known.estimated_after)
        types = to_scheduler.real_card_types(nodes)
        alike: dict[scheduler.Work, scheduler.Estimate | None] = {}
        for known in stale:
            work = known.work
            if work not in alike:
                if known.estimated_after >= 0 and (re_estimate := re_estimate - 1) < 0:
                    break
                simulated, kind = to_scheduler.runs_simulated(work.request, types), known.handler
                alike[work] = self._history.remaining(work, now_s, simulated, kind=kind)
            known.job, known.estimated_after = replace(known.job, estimate=alike[work]), ended


def _before_its_estimate(job: scheduler.Job, known: Known, nodes: _Nodes) -> scheduler.Job:
    """Keep a job from displacing others while a node could still find that it fits nowhere."""
    if job.held or not grouping.can_be_estimated(job, nodes):
        return job
    # Whether one that can share a base waits is decided with its group.
    must_wait = known.leaves_size_open and known.member is None
    return replace(job, size_pending=True, held=grouping.ESTIMATING * must_wait)


def _as_of(known: Known, admins: set[str], now_s: float) -> scheduler.Job:
    job = known.job
    if known.paused:
        return replace(job, held="It is paused, and waits to be resumed.")
    if known.booking:
        return replace(job, held="It waits for its booked time.")
    if known.handler.tests_nodes:
        return replace(job, held="It goes ahead of the queue, once what it tests has room.")
    admin = job.user in admins or not known.handler.runs_code
    waits = known.waits_for, known.waits_for_end_of, known.start_at
    if not (any(waits) or known.avoid or job.admin != admin):
        return job
    job = replace(job, admin=admin, avoid=retry_policy.avoided(known.avoid, now_s))
    return to_scheduler.waiting(job, *waits, now_s)
