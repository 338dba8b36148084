"""Waits against FIFO, and quoted starts against jobd's rule, on a fleet of equal nodes.

python benchmarks/scheduler_replay.py TRACE [--nodes 72] [--cards 8]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from scheduler import Card, Node, Run, Settings
from scheduler.sim.predict import RecentRuns
from scheduler.sim.replay import FIFO, Outcome, replay
from scheduler.sim.traces import CARD_PARTS, TraceJob, read_jobs


def summed_p50s(jobs: list[TraceJob], outcomes: list[Outcome], numbers: list[int]) -> dict[str, list[float]]:
    """jobd's quoted waits: the p50s of the jobs running and queued ahead, added up.

    The rule can be read as counting a running job's whole p50 or only what is left of it, so both are given.
    """
    submit = np.array([job.submit_s for job in jobs])
    start = np.array([np.inf if got.start_s is None else got.start_s for got in outcomes])
    end = start + [np.inf if job.duration_s is None else job.duration_s for job in jobs]
    rule, ending = RecentRuns(), np.argsort(-end).tolist()
    quotes: dict[str, list[float]] = {"whole p50s": [], "what is left of them": []}
    for number in numbers:
        now = submit[number]
        while end[ending[-1]] <= now:
            job = jobs[done := ending.pop()]
            rule.add(Run(done, job.work, start[done], job.duration_s, job.outcome))
        ahead = np.flatnonzero(end[:number] > now)
        p50 = np.array([guess.p50_s if (guess := rule.estimate(jobs[at].work, now)) else 0 for at in ahead])
        quotes["whole p50s"].append(p50.sum())
        quotes["what is left of them"].append(np.maximum(p50 - np.maximum(now - start[ahead], 0), 0).sum())
    return quotes


def timed_replay(nodes: list[Node], jobs: list[TraceJob], policy: str) -> tuple[list[Outcome], np.ndarray]:
    wall, cpu = time.perf_counter(), time.process_time()
    outcomes = replay(nodes, jobs, policy)
    waits = np.array([got.start_s for got in outcomes], dtype=float) - [job.submit_s for job in jobs]
    print(
        f"{policy:9} mean wait {np.nanmean(waits) / 3600:.2f} h, longest {np.nanmax(waits) / 3600:.1f} h, "
        f"{np.isnan(waits).sum()} never started  "
        f"{time.perf_counter() - wall:.0f} s wall, {time.process_time() - cpu:.0f} s CPU"
    )
    return outcomes, waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--nodes", type=int, default=72)
    parser.add_argument("--cards", type=int, default=8)
    parser.add_argument("--no-fifo", action="store_true", help="skip the baseline")
    args = parser.parse_args()
    jobs = sorted(read_jobs(args.trace, timed=True), key=lambda job: job.submit_s)
    cards = tuple(Card(index, "v100", CARD_PARTS, CARD_PARTS) for index in range(args.cards))
    nodes = [Node(f"node-{number:04}", cards=cards) for number in range(args.nodes)]
    if not args.no_fifo:
        timed_replay(nodes, jobs, FIFO)
    outcomes, waits = timed_replay(nodes, jobs, Settings().policy)
    quoted = [at for at, got in enumerate(outcomes) if waits[at] > 0 and got.predicted_start_s is not None]
    if not quoted:
        return
    ours = [(outcomes[at].predicted_start_s or 0) - jobs[at].submit_s for at in quoted]
    print(f"median error of the quoted start, on {len(quoted)} of the {np.sum(waits > 0)} jobs that waited:")
    rules = {
        f"jobd's rule, {reading}": quotes for reading, quotes in summed_p50s(jobs, outcomes, quoted).items()
    }
    for name, quotes in {"forecast": ours, **rules, "quoting no wait": [0.0]}.items():
        print(f"  {name:36} {np.median(np.abs(waits[quoted] - quotes)) / 3600:.2f} h")


if __name__ == "__main__":
    main()
