"""How long jobs are expected to run, and when running jobs should end."""

import math
from dataclasses import replace

import numpy as np

from .model import Estimate, Job, Running
from .node_arrays import Floats

# With nothing to go on, a job is guessed to run as long again as it has, and at least this long.
UNKNOWN_RUN_S = 600.0

END_INPUTS = 6
"""The length of what `end_inputs` returns."""


def scaled(seconds: float, estimate: Estimate, speed: float | None) -> float:
    """Convert seconds at the estimate's card speed to seconds at `speed`."""
    return seconds * estimate.speed / speed if estimate.speed and speed else seconds


def longest_run_s(job: Job, speed: float | None) -> float:
    """Return the run time that backfill counts on: the job's p90, or its time limit if that is less."""
    estimate, limit_s = job.estimate, job.time_limit_s or math.inf
    likely_s = scaled(estimate.p90_s, estimate, speed) if estimate else math.inf
    return likely_s if likely_s < limit_s else limit_s


def remaining_at(run: Running, now: float) -> Estimate | None:
    """Return `run.remaining` less the time since it was estimated, leaving at least 1 s."""
    left = run.remaining
    if left is None or run.estimated_s is None:
        return left
    age_s = now - run.estimated_s
    return replace(left, p50_s=max(left.p50_s - age_s, 1), p90_s=max(left.p90_s - age_s, 1))


def end_inputs(run: Running, speed: float | None) -> tuple[float, ...]:
    """Return what `expected_ends` needs to know of a job on cards of this speed. NaN stands for None."""
    job = run.job
    return (
        run.started_s,
        run.stopping,
        run.remaining.p50_s if run.remaining else math.nan,
        math.nan if run.estimated_s is None else run.estimated_s,
        scaled(job.estimate.p50_s, job.estimate, speed) if job.estimate else math.nan,
        job.time_limit_s or math.inf,
    )


def expected_ends(inputs: Floats, snapshot_s: float, now: float) -> Floats:
    """Return when each job should end, always after `now`. Each column of `inputs` is from `end_inputs`."""
    started_s, stopping, left_s, estimated_s, run_s, time_limit_s = inputs
    left_s = np.where(np.isnan(estimated_s), left_s, np.maximum(left_s - (snapshot_s - estimated_s), 1))
    end_s = np.where(np.isnan(left_s), started_s + run_s, snapshot_s + left_s)
    limit_s = started_s + time_limit_s
    only_a_limit = np.isnan(run_s) & (time_limit_s < np.inf)
    guess_s = np.where(only_a_limit, limit_s, now + np.maximum(now - started_s, UNKNOWN_RUN_S))
    end_s = np.minimum(np.where(end_s > now, end_s, guess_s), limit_s)
    return np.where(stopping, now + 1, np.maximum(end_s, now + 1))
