"""Forecasts of when and where jobs will run, from rollouts of the planner on estimated run times."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from .cluster import Cluster
from .feasibility import check_fit
from .model import Job, JobId, Running, Snapshot
from .ordering import Queue
from .planner import plan
from .results import Eta, Preview
from .rollout import Rollout, SimulatedRun, left_s

_MOST_SIMULATED = 1000


def forecast(
    snapshot: Snapshot,
    now: float,
    *,
    plays: int = 8,
    work: int = 400_000,
    only: Collection[JobId] | None = None,
) -> dict[JobId, Eta]:
    """Return an `Eta` for every running and queued job, or just for `only`, which can be quicker.

    One rollout with every job at its p50 gives the p50s and the places, so they form a timeline without
    overlaps. `plays` more rollouts, with sampled run times, give the p90s. `work` bounds the first rollout
    (about four seconds per million), and the others together; jobs that a rollout does not reach are
    extrapolated. Later submissions are not foreseen. The samples are seeded, so the result is repeatable.
    """
    cluster = Cluster(snapshot, now)
    ready = list(cluster.queue.ordered(cluster.usage, now))
    held = sorted((job for job in snapshot.queued if job.held), key=lambda job: job.id)
    jobs = [run.job for run in cluster.capacity.runs.values()] + ready + held
    wanted = {job.id for job in jobs} if only is None else set(only)
    to_be_ready = [job for job in held if job.after or job.not_before_s]
    booked = [job for job in held if job.id in cluster.calendar.bookings]
    cluster.queue = Queue(
        cluster.fleet,
        ready[:_MOST_SIMULATED] + to_be_ready[:_MOST_SIMULATED] + booked,
        cluster.calendar.owners,
    )
    ids, budgets = [job.id for job in jobs], [work] + [work // max(plays, 1)] * plays
    results = [
        Rollout(cluster, now, dict(zip(ids, sample, strict=True))).run(wanted, ready, budget)
        for sample, budget in zip(_samples(len(jobs), plays), budgets, strict=True)
    ]
    return {
        job.id: _eta(job, cluster.capacity.runs.get(job.id), results, now) for job in jobs if job.id in wanted
    }


def preview(snapshot: Snapshot, job: Job, now: float, *, plays: int = 3, work: int = 40_000) -> Preview:
    """Say what would happen if `job` joined the queue. Give it an unused id, and `submitted_s=now`."""
    settings = replace(snapshot.settings, max_starts=len(snapshot.queued) + 1)
    snapshot = replace(snapshot, queued=(*snapshot.queued, job), settings=settings)
    planned = plan(snapshot, now, explain=[job.id])
    starts = [start.explanation for start in planned.starts if start.job_id == job.id]
    misfit = None if starts else check_fit(job.request, snapshot.nodes)
    eta = (
        Eta(job.id, basis=misfit.message)
        if misfit
        else forecast(snapshot, now, plays=plays, work=work, only=[job.id])[job.id]
    )
    return Preview(bool(starts), starts[0] if starts else planned.waits[0].explanation, eta, misfit)


def _samples(jobs: int, plays: int) -> Iterator[list[float]]:
    """Yield each rollout's samples: all 0 (the p50) first, then shuffled steps from -1 to 1 (the p90)."""
    yield [0.0] * jobs
    if plays > 0:
        levels = np.array([NormalDist().inv_cdf(level) for level in np.linspace(0.9, 0.1, plays).tolist()])
        yield from (
            np.random.default_rng(0).permuted(np.tile(levels / levels[0], (jobs, 1)), axis=1).T.tolist()
        )


def _eta(job: Job, run: Running | None, results: list[dict[JobId, SimulatedRun]], now: float) -> Eta:
    """Combine a job's runs in the rollouts, of which the first is at the p50s, into its forecast."""
    median = results[0].get(job.id)
    if median is None:
        return Eta(
            job.id, basis=job.held or "it waits for hardware, or for jobs whose run time is not known yet"
        )
    simulated = [result[job.id] for result in results if job.id in result]
    latest_start_s = max(other.start_s for other in simulated)
    latest_end_s = max(other.end_s for other in simulated)
    estimate = run.remaining if run and run.remaining else job.estimate
    basis = "its time limit" if job.time_limit_s else "no run has finished yet"
    if estimate:
        basis = estimate.basis or "its estimate"
    if median.resumed:
        basis = f"it is to be preempted and to resume; run time: {basis}"
    elif run:
        latest_start_s, latest_end_s = now, now + left_s(run, now, 1, median.speed)
    else:
        p90_s = left_s(Running(job, (), median.start_s), median.start_s, 1, median.speed)
        latest_end_s = max(latest_end_s, median.start_s + p90_s)
        if job.is_hold and job.held and not (job.after or job.not_before_s):
            latest_end_s, basis = median.end_s, "its booking"
        elif median.start_s > now:
            method = (
                "a rough count of the work ahead" if not median.allocations else "the queue played forward"
            )
            basis = f"start: {method}; run time: {basis}"
    times = (median.start_s, latest_start_s, median.end_s, latest_end_s)
    start, late_start, end, late_end = (max(t - now, 0.0) if t < math.inf else None for t in times)
    return Eta(job.id, start, late_start, end, late_end, basis, median.allocations)
