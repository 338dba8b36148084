"""A rollout: one simulated future, in which jobs end at sampled times and the planner fills the room."""

import heapq
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .calendar import Outlook
from .cluster import Cluster
from .cycle import Cycle
from .fair_share import UsageMeter, cards_held
from .matching import Constraints
from .model import Allocation, Estimate, Job, JobId, Running
from .node_arrays import CPU, SLOTS
from .ordering import card_seconds
from .run_times import remaining_at, scaled

# Work is counted rather than timed, so that a forecast is repeatable. A unit is a few microseconds.
_PASS_WORK, _FIT_CHECK_WORK = 100, 8
_STOP_S = 30.0
_MOST_CPUS_PER_NODE = 64
_MOST_CHECKED = 500


class SimulatedRun(NamedTuple):
    """A job's run in one rollout, without `allocations` if it was only extrapolated."""

    start_s: float
    end_s: float
    allocations: tuple[Allocation, ...] = ()
    speed: float | None = None
    resumed: bool = False


def left_s(run: Running, now: float, sample: float, speed: float | None) -> float:
    """Return the job's time left: its p50 for a `sample` of 0, its p90 for 1; infinite if unknown."""
    job, elapsed_s = run.job, now - run.started_s
    seconds = math.inf
    if run.stopping:
        seconds = _stop_s(job)
    elif remaining := remaining_at(run, now):
        seconds = _sampled_s(remaining, sample)
    elif job.estimate:
        seconds = scaled(_sampled_s(job.estimate, sample), job.estimate, speed) - elapsed_s
        seconds = seconds if seconds > 0 else elapsed_s
    return min(seconds, max(job.time_limit_s - elapsed_s, 1)) if job.time_limit_s else seconds


def _stop_s(job: Job) -> float:
    return min(_STOP_S, max(job.grace_s, 1))


def _sampled_s(estimate: Estimate, sample: float) -> float:
    p50_s = max(estimate.p50_s, 1e-3)
    return p50_s * math.pow(max(estimate.p90_s / p50_s, 1), sample)


class Rollout:
    """One simulated future, on a copy of the cluster. `sample` has each job's, as in `left_s`."""

    def __init__(self, cluster: Cluster, now: float, sample: dict[JobId, float]) -> None:
        self._cluster = cluster.copy()
        self._meter = UsageMeter(cluster.usage, now, cluster.fleet.settings.half_life_s)
        self._now, self._samples = now, sample
        self._runs: dict[JobId, SimulatedRun] = {}
        self._ends: list[tuple[float, JobId]] = []
        self._preempted: dict[JobId, Job] = {}
        self._resumed: set[JobId] = set()
        self._children = [
            job for job in cluster.queue.jobs.values() if job.held and job.id not in cluster.calendar.bookings
        ]
        self._next_s: float | None = None
        self._done: set[JobId] = set()
        for run in cluster.capacity.runs.values():
            self._begin(run)

    def run(self, wanted: set[JobId], ready: list[Job], work: int) -> dict[JobId, SimulatedRun]:
        """Simulate until the `wanted` jobs start or `work` is spent. `ready` is the whole queue, in order."""
        cluster = self._cluster
        left_out = [job for job in ready if job.id not in cluster.queue.jobs]
        going = bool(cluster.queue.jobs or cluster.calendar)
        while going and work > 0:
            cluster.usage = self._meter.read(cluster.queue.users(), self._now)
            cycle = Cycle(cluster, self._now)
            runs = [started.run for started in cycle.starts()]
            work -= _PASS_WORK * (1 + len(runs)) + _FIT_CHECK_WORK * cycle.fit_checks
            work -= len(cycle.order) // 4 + len(cluster.capacity.runs) // 8
            for run in runs:
                self._begin(run)
            for preemption in cycle.preemptions.values():
                for victim in preemption.victims:
                    self._preempt(victim)
            evictions, self._next_s = cycle.evictions()
            for victim in dict.fromkeys(eviction.job_id for eviction in evictions):
                self._preempt(victim)
            if self._has_settled(wanted) or (left_out and not cluster.queue.jobs):
                break
            going = self._advance()
        if not wanted <= self._runs.keys():
            self._extrapolate([job for job in ready if job.id not in self._runs] if going else left_out)
        for job_id, booked in cluster.calendar.booked.items():
            if job_id in cluster.sure_bookings:
                one = booked.booking
                self._runs[job_id] = SimulatedRun(one.start_s, one.end_s, one.allocations)
        return self._runs

    def _has_settled(self, wanted: set[JobId]) -> bool:
        """Tell whether the wanted jobs have all started, and none may yet be evicted."""
        if not wanted <= self._runs.keys():
            return False
        cluster = self._cluster
        if self._next_s is None:
            return True
        promised = {loan.node for loan in cluster.calendar.loans.values()}
        promised |= {part.node for one in cluster.calendar.bookings.values() for part in one.allocations}
        return not any(
            job_id in wanted and self._next_s < self._runs[job_id].end_s < math.inf and part.node in promised
            for job_id, run in cluster.capacity.runs.items()
            for part in run.allocations
        )

    def _begin(self, run: Running) -> None:
        job = run.job
        speed = self._cluster.capacity.speed_of(job.id) if job.estimate and job.estimate.speed else None
        end_s = self._now + left_s(run, self._now, self._samples[job.id], speed)
        self._runs[job.id] = SimulatedRun(
            run.started_s, end_s, run.allocations, speed, job.id in self._resumed
        )
        self._meter.start(job, self._now)
        if end_s < math.inf:
            heapq.heappush(self._ends, (end_s, job.id))

    def _preempt(self, victim: JobId) -> None:
        """Stop the victim after its grace, to be queued again with the rest of its work."""
        runs, simulated = self._cluster.capacity.runs, self._runs.pop(victim)
        self._cluster.capacity.mark_stopping(victim)
        rest_s = simulated.end_s - self._now
        rest = Estimate(rest_s, rest_s, speed=simulated.speed) if rest_s < math.inf else None
        self._preempted[victim] = replace(runs[victim].job, estimate=rest, queued_s=self._now)
        self._resumed.add(victim)
        gone_s = self._now + _stop_s(runs[victim].job)
        self._ends = sorted([end for end in self._ends if end[1] != victim] + [(gone_s, victim)])

    def _advance(self) -> bool:
        """Move on to the next end of a job, or time that one waits for; return False if none is known."""
        due = [at_s for child in self._children if (at_s := child.not_before_s) and at_s > self._now]
        due += [] if self._next_s is None else [self._next_s]
        if not (self._ends or due):
            return False
        cluster, then = self._cluster, min(due + [end_s for end_s, _ in self._ends[:1]])
        self._now = then
        while self._ends and self._ends[0][0] <= then:
            job = cluster.capacity.remove(heapq.heappop(self._ends)[1]).job
            self._meter.stop(job, then)
            if job.id in self._preempted:
                cluster.queue.add(self._preempted.pop(job.id))
            else:
                self._done.add(job.id)
        waiting, self._children = self._children, []
        for child in waiting:
            if self._done.issuperset(child.after) and (child.not_before_s or then) <= then:
                cluster.queue.add(replace(child, held="", queued_s=then))
            else:
                self._children.append(child)
        return True

    def _extrapolate(self, jobs: list[Job]) -> None:
        """Give the jobs whichever cards (or CPUs) come free first, on any nodes."""
        pools = {True: self._free_times(cards=True), False: self._free_times(cards=False)}
        possible: dict[Constraints, bool] = {}
        outlook = Outlook(self._cluster.calendar, self._now)
        for job in _in_fair_share_order(jobs):
            request, constraints = job.request, self._cluster.constraints(job, 1.0, outlook.for_job(job))
            if constraints not in possible and len(possible) < _MOST_CHECKED:
                possible[constraints] = self._cluster.matcher(constraints).fits(self._cluster.capacity.empty)
            free_times, needed = pools[request.gpus > 0], _units_needed(job)
            if not possible.get(constraints, True) or needed > len(free_times):
                continue
            start_s = max([heapq.heappop(free_times) for _ in range(needed)])
            run_s = left_s(Running(job, ()), 0, self._samples[job.id], None)
            share = cards_held(request) / needed if request.gpus else 1
            for _ in range(needed):
                heapq.heappush(free_times, start_s + run_s * share)
            if start_s < math.inf:
                self._runs[job.id] = SimulatedRun(start_s, start_s + run_s)

    def _free_times(self, *, cards: bool) -> list[float]:
        """Return when each card, or each CPU, comes free; in rising order, and so a heap."""
        fleet, capacity = self._cluster.fleet, self._cluster.capacity
        cpus = np.minimum(
            np.minimum(fleet.installed[CPU] // 1000, fleet.installed[SLOTS]), _MOST_CPUS_PER_NODE
        )
        free_times = int((np.count_nonzero(fleet.kind, axis=0) if cards else cpus)[fleet.up].sum())
        busy = [
            self._runs[job_id].end_s
            for job_id, run in capacity.runs.items()
            if (run.job.request.gpus > 0) == cards and job_id in self._runs
            for _ in range(_units_needed(run.job))
        ]
        return sorted(busy + [self._now] * free_times)[len(busy) :]


def _in_fair_share_order(jobs: list[Job]) -> list[Job]:
    """Sort jobs so that users get equal work within a priority, as fair share does over time."""
    assigned: dict[str, float] = defaultdict(float)
    rank: dict[JobId, tuple[int, float]] = {}
    for job in jobs:
        assigned[job.user] += card_seconds(job)
        rank[job.id] = (-job.priority, assigned[job.user])
    return sorted(jobs, key=lambda job: rank[job.id])


def _units_needed(job: Job) -> int:
    return job.request.nodes * (job.request.gpus or max(math.ceil(job.request.cpus), 1))
