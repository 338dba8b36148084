"""The `predict` simulation: each job starts at submission, and is estimated from what was known then."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..estimates.history import History
from ..estimates.records import Run, Work
from ..model import Estimate
from .traces import TraceJob


class RecentRuns:
    """The baseline, jobd's rule: quantiles of the last 50 completed runs of a command; nothing under 3."""

    def __init__(self) -> None:
        self._seconds: dict[object, list[float]] = defaultdict(list)

    def add(self, run: Run) -> None:
        if run.outcome == "completed" and run.duration_s is not None:
            self._seconds[run.work.project, run.work.command].append(run.duration_s)

    def estimate(self, work: Work, now: float) -> Estimate | None:
        seconds = self._seconds[work.project, work.command][-50:]
        return Estimate(*np.quantile(seconds, [0.5, 0.9]).tolist()) if len(seconds) >= 3 else None


PREDICTORS: dict[str, type[History] | type[RecentRuns]] = {"history": History, "jobd": RecentRuns}


class Accuracy(NamedTuple):
    within_2x: float
    """Of all jobs that ended; no estimate counts as a miss."""
    under_p90: float
    pinball: float
    """Of p90, in natural logs. This and `under_p90` count only jobs with an estimate."""


def by_submission(jobs: Sequence[TraceJob]) -> list[int]:
    """Return the jobs' indices in order of submission."""
    return sorted(range(len(jobs)), key=lambda number: jobs[number].submit_s)


def predict(jobs: Sequence[TraceJob], policy: str = "history") -> list[Estimate | None]:
    history = PREDICTORS[policy]()
    estimates: list[Estimate | None] = [None] * len(jobs)
    ends: list[tuple[float, int]] = []
    for number in by_submission(jobs):
        job = jobs[number]
        while ends and ends[0][0] <= job.submit_s:
            ended = jobs[done := heapq.heappop(ends)[1]]
            history.add(Run(done, ended.work, ended.submit_s, ended.duration_s, ended.outcome))
        estimates[number] = history.estimate(job.work, job.submit_s)
        history.add(Run(number, job.work, job.submit_s, outcome="running"))
        if job.duration_s is not None:
            heapq.heappush(ends, (job.submit_s + job.duration_s, number))
    return estimates


def accuracy(jobs: Sequence[TraceJob], estimates: Sequence[Estimate | None]) -> Accuracy | None:
    ended = [
        (job.duration_s, guess)
        for job, guess in zip(jobs, estimates, strict=True)
        if job.duration_s is not None
    ]
    rows = [(seconds, guess.p50_s, guess.p90_s) for seconds, guess in ended if guess]
    if not rows:
        return None
    truth, p50, p90 = np.maximum(rows, 1).T
    over = np.log(truth / p90)
    within = np.count_nonzero((p50 <= 2 * truth) & (truth <= 2 * p50)) / len(ended)
    return Accuracy(
        float(within), float(np.mean(over <= 0)), float(np.maximum(0.9 * over, -0.1 * over).mean())
    )
