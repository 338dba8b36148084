"""The running jobs, for the scheduler, with how long each has left."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from uuid import UUID

import scheduler
from fleet.cluster import to_scheduler
from fleet.cluster.node_state import NodeView, once_per_view
from fleet.jobs.metrics import progress
from fleet.jobs.models import Attempt, Launch
from fleet.planning.run_history import RunHistory
from fleet.planning.shared_base import grouping
from gpufleet.states import JobState


class _Part(NamedTuple):
    launch: Launch
    attempt: Attempt
    allocation: scheduler.Allocation
    stopping: bool


@dataclass
class _Run:
    attempt: Attempt
    work: scheduler.Work
    job: scheduler.Job
    left: scheduler.Estimate | None = None
    estimated_s: float = 0
    parts: list[_Part] = field(default_factory=list)
    shown: scheduler.Running | None = None
    """Kept while its parts and estimate stay, as the scheduler looks only at what is new."""


class Running:
    def __init__(self, history: RunHistory) -> None:
        self._history = history
        self._runs: dict[int, _Run] = {}

    def jobs(self, fleet: list[NodeView], now_s: float, re_estimate: int) -> tuple[scheduler.Running, ...]:
        parts: dict[int, list[_Part]] = defaultdict(list)
        for view in fleet:
            for part in _parts_on(view):
                parts[part.attempt.id].append(part)
        self._runs = {pk: self._run_of(found[0].attempt, now_s) for pk, found in parts.items()}
        if re_estimate:
            oldest = sorted(self._runs.values(), key=lambda run: run.estimated_s)[:re_estimate]
            self._estimate_again(oldest, now_s)
        running: list[scheduler.Running] = []
        attached: dict[UUID, list[scheduler.Running]] = defaultdict(list)
        for pk, found in parts.items():
            base_launch_id = found[0].launch.base_launch_id
            (attached[base_launch_id] if base_launch_id else running).append(
                _as_of(self._runs[pk], found, now_s)
            )
        launches = {one.pk: (view, one) for view in (fleet if attached else ()) for one in view.launches}
        for pk_of_base, members in attached.items():
            base = launches.get(pk_of_base)
            running += _charged_once(members, to_scheduler.allocation_of(*base)) if base else members
        return tuple(running)

    def _run_of(self, attempt: Attempt, now_s: float) -> _Run:
        known = self._runs.get(attempt.id)
        if known and known.attempt is attempt:
            return known
        work = to_scheduler.work_of(attempt.job, attempt.request)
        if until := attempt.job.parsed.booked_until:
            left_s = (until - (attempt.started_at or attempt.placed_at)).total_seconds()
            work = replace(work, time_limit_s=max(left_s, 0.001))
        run = _Run(attempt, work, to_scheduler.job_of(attempt.job, work))
        if known and known.work.time_limit_s == work.time_limit_s:
            run.left, run.estimated_s = known.left, known.estimated_s
        else:
            self._estimate(run, progress.of(attempt.progress, now_s), now_s)
        return run

    def _estimate_again(self, runs: list[_Run], now_s: float) -> None:
        """Estimate from freshly read progress, which changes too often to invalidate a node."""
        attempts = Attempt.objects.filter(pk__in=[run.attempt.pk for run in runs])
        latest = dict(attempts.values_list("pk", "progress"))
        for run in runs:
            self._estimate(run, progress.of(latest[run.attempt.pk], now_s), now_s)

    def _estimate(self, run: _Run, reported: scheduler.Progress | None, now_s: float) -> None:
        attempt = run.attempt
        elapsed_s = max(0, now_s - attempt.started_at.timestamp()) if attempt.started_at else 0
        # History is in the time of a job that is alone. Live progress is in its own.
        sharers = 1 if reported and reported.per_s else attempt.sharers
        alone_s = elapsed_s / sharers
        left = self._history.remaining(
            run.work, now_s, attempt.simulated, alone_s, attempt.speed, reported, attempt.job.handler
        )
        run.left, run.estimated_s, run.shown = grouping.stretched(left, sharers), now_s, None


@once_per_view
def _parts_on(view: NodeView) -> list[_Part]:
    in_use, online = {launch.base_launch_id for launch in view.launches}, view.node.online
    return [
        _Part(one, one.attempt, to_scheduler.allocation_of(view, one), bool(one.stop_reason) and online)
        for one in view.launches
        if one.pk not in in_use
    ]


def _as_of(run: _Run, parts: list[_Part], now_s: float) -> scheduler.Running:
    if run.shown is None or run.parts != parts or run.parts[0].launch is not parts[0].launch:
        attempt, job = run.attempt, run.job
        if attempt.state != JobState.RUNNING or parts[0].launch.base_key:
            # Its job has moved on, but a silent node may still be running it, or a base launch ending.
            job = replace(job, id=-attempt.pk, preemptible=False)
        run.parts = parts
        run.shown = scheduler.Running(
            job=job,
            allocations=tuple([part.allocation for part in parts]),
            started_s=(attempt.started_at or attempt.placed_at).timestamp(),
            stopping=all(part.stopping for part in parts),
            remaining=run.left,
            estimated_s=run.estimated_s,
            placed_s=attempt.placed_at.timestamp(),
        )
    if run.attempt.started_at is None and run.job.time_limit_s and not run.job.is_hold:
        # It is being set up, and its limit has yet to begin.
        return replace(run.shown, started_s=max(now_s, run.shown.started_s))
    return run.shown


def _expected_end_s(run: scheduler.Running) -> float:
    return run.remaining.p50_s + (run.estimated_s or 0) if run.remaining else 0


def _charged_once(members: list[scheduler.Running], held: scheduler.Allocation) -> list[scheduler.Running]:
    """Charge a base launch's room to the job that should end last. The others hold a job slot each."""
    last = max(members, key=lambda run: (not run.stopping, _expected_end_s(run), run.job.id))
    nothing = scheduler.Request(cpus=0)
    ends_s = [run.job.time_limit_s and run.started_s + run.job.time_limit_s for run in members]
    limit_s = max(filter(None, ends_s)) - last.started_s if all(ends_s) else None
    return [
        replace(run, job=replace(run.job, time_limit_s=limit_s), allocations=(held,))
        if run is last
        else replace(run, job=replace(run.job, request=nothing, preemptible=False))
        for run in members
    ]
