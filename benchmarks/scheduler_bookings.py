"""Bookings in a replay: whether they start on time, and what they cost in idle cards.

python benchmarks/scheduler_bookings.py TRACE [--notice-h 24] [--time-limits]

Random jobs that a hold could be (1 to 24 hours, on one node) become bookings, until they make up `--share` of
the trace's card-hours. Each is for the time at which the job was submitted, and is made up to `--notice-h`
before. So both replays do the same work.
"""

import argparse
import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

from scheduler import Card, Node
from scheduler.sim.replay import Outcome, replay
from scheduler.sim.traces import CARD_PARTS, TraceJob, read_jobs

HOUR, CARDS = 3600, 8
LIMITS_S = [hours * HOUR for hours in (1, 4, 12, 24, 48, 96, 168, 336, 720, math.inf)]


def card_hours(job: TraceJob) -> float:
    return job.work.request.gpus * (job.duration_s or 0) / HOUR


def with_time_limit(job: TraceJob) -> TraceJob:
    """Give a job the round limit that a careful person might: the first above 1.5 times its run time."""
    limit_s = next(limit_s for limit_s in LIMITS_S if limit_s >= 1.5 * (job.duration_s or 0))
    return replace(job, work=replace(job.work, time_limit_s=limit_s if limit_s < math.inf else None))


def with_bookings(
    jobs: list[TraceJob], share: float, notice_s: float, rng: random.Random
) -> tuple[list[TraceJob], dict[int, float]]:
    on_one_node = [at for at, job in enumerate(jobs) if job.work.request.gpus <= CARDS]
    eligible = [at for at in on_one_node if HOUR <= (jobs[at].duration_s or 0) <= 24 * HOUR]
    rng.shuffle(eligible)
    changed, booked_for, wanted = list(jobs), {}, share * sum(map(card_hours, jobs))
    for at in eligible:
        if wanted <= 0:
            break
        wanted -= card_hours(jobs[at])
        booked_for[at] = jobs[at].submit_s
        changed[at] = replace(jobs[at], submit_s=jobs[at].submit_s - rng.uniform(0.1, 1) * notice_s)
    return changed, booked_for


def idle_while_waiting(jobs: list[TraceJob], outcomes: list[Outcome], booked: set[int], cards: int) -> float:
    """Add up the card-hours that no job holds while at least one ordinary job waits."""
    changes = []
    for at, (job, got) in enumerate(zip(jobs, outcomes, strict=True)):
        if got.start_s is not None:
            held = job.work.request.gpus
            changes += [(got.start_s, held, 0), (got.start_s + (job.duration_s or 0), -held, 0)]
            changes += [] if at in booked else [(job.submit_s, 0, 1), (got.start_s, 0, -1)]
    times, held, waiting = np.array(sorted(changes)).T
    return float((np.diff(times) * (cards - held.cumsum()[:-1]) * (waiting.cumsum()[:-1] > 0)).sum() / HOUR)


def least_kept(jobs: list[TraceJob], booked_for: dict[int, float]) -> float:
    """Return the card-hours that any planner must keep from jobs without a time limit.

    At each moment, that is the most cards known to be booked for later, less those that bookings hold.
    """
    step_s, first_s = 300, min(jobs[at].submit_s for at in booked_for)
    known = np.zeros(int((max(booked_for.values()) + 24 * HOUR - first_s) / step_s) + 2)
    made, kept = sorted(booked_for, key=lambda at: -jobs[at].submit_s), 0.0
    for step in range(len(known)):
        while made and jobs[made[-1]].submit_s <= first_s + step * step_s:
            job, start_s = jobs[made[-1]], booked_for[made.pop()] - first_s
            known[int(start_s / step_s) : int((start_s + (job.duration_s or 0)) / step_s)] += (
                job.work.request.gpus
            )
        kept += known[step:].max() - known[step]
    return kept * step_s / HOUR


def mean_wait_h(jobs: list[TraceJob], outcomes: list[Outcome], booked: set[int]) -> float:
    started = [(at, got.start_s) for at, got in enumerate(outcomes) if got.start_s is not None]
    return float(np.mean([start_s - jobs[at].submit_s for at, start_s in started if at not in booked]) / HOUR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--nodes", type=int, default=72)
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--notice-h", type=float, nargs="+", default=[24])
    parser.add_argument("--time-limits", action="store_true", help="give the jobs made-up time limits")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    jobs = sorted(read_jobs(args.trace, timed=True), key=lambda job: job.submit_s)
    jobs = [with_time_limit(job) for job in jobs] if args.time_limits else jobs
    cards = tuple(Card(index, "v100", CARD_PARTS, CARD_PARTS) for index in range(CARDS))
    nodes, count = (
        [Node(f"node-{number:04}", cards=cards) for number in range(args.nodes)],
        CARDS * args.nodes,
    )
    work, plain = sum(map(card_hours, jobs)), replay(nodes, jobs, quotes=0)
    before = idle_while_waiting(jobs, plain, set(), count)
    print(f"{work:,.0f} card-hours of work. Without bookings:")
    print(
        f"  {before:,.0f} idle while jobs wait; mean wait {mean_wait_h(jobs, plain, set()):.2f} h", flush=True
    )
    for notice_h in args.notice_h:
        changed, booked_for = with_bookings(jobs, args.share, notice_h * HOUR, random.Random(args.seed))
        outcomes = replay(nodes, changed, quotes=0, booked_for=booked_for)
        taken = [at for at in booked_for if not outcomes[at].misfit]
        on_time = sum(outcomes[at].start_s == booked_for[at] for at in taken)
        idle = idle_while_waiting(changed, outcomes, set(booked_for), count)
        booked = sum(card_hours(jobs[at]) for at in taken)
        print(f"With {booked / work:.1%} booked, up to {notice_h:g} h ahead:")
        print(f"  {on_time} of {len(taken)} on time; {len(booked_for) - len(taken)} refused")
        more = f"{idle / before - 1:+.1%}, or {(idle - before) / work:+.1%} of the work"
        wait_h = mean_wait_h(changed, outcomes, set(booked_for))
        print(f"  {idle:,.0f} idle while jobs wait ({more}); mean wait {wait_h:.2f} h")
        print(
            f"  {least_kept(changed, booked_for):,.0f} must be kept from jobs without a time limit",
            flush=True,
        )


if __name__ == "__main__":
    main()
