"""One play of the future: jobs end as drawn, and the planner fills the room."""

import copy
import heapq
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .cycle import Cluster, Cycle
from .demand import Ask
from .fleet import CPU, SLOTS
from .ledger import scaled
from .model import Allocation, Estimate, Job, JobId, Running
from .ordering import card_seconds
from .usage import UsageMeter, cards_held

# Work is counted rather than timed, so that a forecast is repeatable. A unit is a few microseconds.
_PASS_WORK, _LOOK_WORK = 100, 8
_STOP_S = 30.0
_MOST_LANES = 64
_MOST_CHECKED = 500


class Turn(NamedTuple):
    """A job's run in one play. It has no `allocations` if it was only extrapolated."""

    start_s: float
    end_s: float
    allocations: tuple[Allocation, ...] = ()
    speed: float | None = None
    resumed: bool = False


def left_s(run: Running, now: float, luck: float, speed: float | None) -> float:
    """How much longer the job runs, at its p50 with a `luck` of 0 and its p90 with 1; infinite if unknown."""
    job, elapsed_s = run.job, now - run.started_s
    seconds = math.inf
    if run.stopping:
        seconds = _STOP_S
    elif run.remaining:
        seconds = _drawn_s(run.remaining, luck)
    elif job.estimate:
        seconds = scaled(_drawn_s(job.estimate, luck), job.estimate, speed) - elapsed_s
        seconds = seconds if seconds > 0 else elapsed_s
    return min(seconds, max(job.time_limit_s - elapsed_s, 1)) if job.time_limit_s else seconds


def _drawn_s(estimate: Estimate, luck: float) -> float:
    p50_s = max(estimate.p50_s, 1e-3)
    return p50_s * math.pow(max(estimate.p90_s / p50_s, 1), luck)


class Play:
    """Works on its own copy of the cluster. `luck` is each job's, as in `left_s`."""

    def __init__(self, cluster: Cluster, now: float, luck: dict[JobId, float]) -> None:
        self._cluster = copy.copy(cluster)
        self._cluster.ledger, self._cluster.queue = cluster.ledger.copy(), cluster.queue.copy()
        self._meter = UsageMeter(cluster.usage, now, cluster.fleet.settings.half_life_s)
        self._now, self._luck = now, luck
        self._turns: dict[JobId, Turn] = {}
        self._ends: list[tuple[float, JobId]] = []
        self._preempted: dict[JobId, Job] = {}
        self._resumed: set[JobId] = set()
        self._children = [job for job in cluster.queue.jobs.values() if job.held]
        self._done: set[JobId] = set()
        for run in cluster.ledger.runs.values():
            self._begin(run)

    def run(self, wanted: set[JobId], ready: list[Job], work: int) -> dict[JobId, Turn]:
        """Play until the `wanted` jobs have started. `ready` is the whole queue, played or not, in order."""
        cluster = self._cluster
        left_out = [job for job in ready if job.id not in cluster.queue.jobs]
        going = bool(cluster.queue.jobs)
        while going and work > 0:
            cluster.usage = self._meter.read(cluster.queue.users(), self._now)
            cycle = Cycle(cluster, self._now)
            runs = [started.run for started in cycle.starts()]
            work -= _PASS_WORK * (1 + len(runs)) + _LOOK_WORK * cycle.looks
            work -= len(cycle.order) // 4 + len(cluster.ledger.runs) // 8
            for run in runs:
                self._begin(run)
            for claim in cycle.claims.values():
                for victim in claim.victims:
                    self._preempt(victim)
            if wanted <= self._turns.keys() or (left_out and not cluster.queue.jobs):
                break
            going = self._advance()
        if not wanted <= self._turns.keys():
            self._extrapolate([job for job in ready if job.id not in self._turns] if going else left_out)
        return self._turns

    def _begin(self, run: Running) -> None:
        job = run.job
        speed = self._cluster.ledger.speed_of(job.id) if job.estimate and job.estimate.speed else None
        end_s = self._now + left_s(run, self._now, self._luck[job.id], speed)
        self._turns[job.id] = Turn(run.started_s, end_s, run.allocations, speed, job.id in self._resumed)
        self._meter.start(job, self._now)
        if end_s < math.inf:
            heapq.heappush(self._ends, (end_s, job.id))

    def _preempt(self, victim: JobId) -> None:
        """The victim stops after its grace, and comes back with the rest of its work."""
        runs, turn = self._cluster.ledger.runs, self._turns.pop(victim)
        runs[victim] = replace(runs[victim], stopping=True)
        rest_s = turn.end_s - self._now
        rest = Estimate(rest_s, rest_s, speed=turn.speed) if rest_s < math.inf else None
        self._preempted[victim] = replace(runs[victim].job, estimate=rest, queued_s=self._now)
        self._resumed.add(victim)
        self._ends = sorted([end for end in self._ends if end[1] != victim] + [(self._now + _STOP_S, victim)])

    def _advance(self) -> bool:
        """Move on to the next end of a job; False if none is known."""
        if not self._ends:
            return False
        cluster, then = self._cluster, self._ends[0][0]
        self._now = then
        while self._ends and self._ends[0][0] <= then:
            job = cluster.ledger.remove(heapq.heappop(self._ends)[1]).job
            self._meter.stop(job, then)
            if job.id in self._preempted:
                cluster.queue.add(self._preempted.pop(job.id))
            else:
                self._done.add(job.id)
        for child in self._children:
            if self._done.issuperset(child.after):
                cluster.queue.add(replace(child, held="", queued_s=then))
        self._children = [child for child in self._children if not self._done.issuperset(child.after)]
        return True

    def _extrapolate(self, jobs: list[Job]) -> None:
        """Deal the jobs out to whichever cards (or CPUs) come free first, wherever those are."""
        pools = {True: self._lanes(cards=True), False: self._lanes(cards=False)}
        possible: dict[Ask, bool] = {}
        for job in _in_turns(jobs):
            request, ask = job.request, self._cluster.ask(job)
            if ask not in possible and len(possible) < _MOST_CHECKED:
                possible[ask] = self._cluster.demand(ask).fits(self._cluster.ledger.empty)
            lanes, needed = pools[request.gpus > 0], _lanes_needed(job)
            if not possible.get(ask, True) or needed > len(lanes):
                continue
            start_s = max([heapq.heappop(lanes) for _ in range(needed)])
            run_s = left_s(Running(job, ()), 0, self._luck[job.id], None)
            share = cards_held(request) / needed if request.gpus else 1
            for _ in range(needed):
                heapq.heappush(lanes, start_s + run_s * share)
            if start_s < math.inf:
                self._turns[job.id] = Turn(start_s, start_s + run_s)

    def _lanes(self, *, cards: bool) -> list[float]:
        """When each card, or each CPU, comes free; in rising order, and so a heap."""
        fleet, ledger = self._cluster.fleet, self._cluster.ledger
        cpus = np.minimum(np.minimum(fleet.capacity[CPU] // 1000, fleet.capacity[SLOTS]), _MOST_LANES)
        lanes = int((np.count_nonzero(fleet.kind, axis=0) if cards else cpus)[fleet.up].sum())
        busy = [
            self._turns[job_id].end_s
            for job_id, run in ledger.runs.items()
            if (run.job.request.gpus > 0) == cards and job_id in self._turns
            for _ in range(_lanes_needed(run.job))
        ]
        return sorted(busy + [self._now] * lanes)[len(busy) :]


def _in_turns(jobs: list[Job]) -> list[Job]:
    """Users get equal work within a priority. Today's order would not last: it shifts as they are served."""
    dealt: dict[str, float] = defaultdict(float)
    turn: dict[JobId, tuple[int, float]] = {}
    for job in jobs:
        dealt[job.user] += card_seconds(job)
        turn[job.id] = (-job.priority, dealt[job.user])
    return sorted(jobs, key=lambda job: turn[job.id])


def _lanes_needed(job: Job) -> int:
    return job.request.nodes * (job.request.gpus or max(math.ceil(job.request.cpus), 1))
