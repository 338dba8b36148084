"""Planning time with 1,000 nodes, 8,000 cards and 10,000 queued jobs, from the snapshot to the plan.

One `Planner` follows a stream of events, with the clock advancing and every plan committed. Its time includes
finding what changed, and so the previous plan's starts. The stateless `plan` is timed on the same snapshots,
and must give the same plans.

python benchmarks/scheduler_scale.py [--rounds 100] [--quotas] [--events-only]
"""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from scheduler import (
    Allocation,
    Card,
    Estimate,
    Job,
    JobId,
    Node,
    Plan,
    Planner,
    Quota,
    Request,
    Running,
    Settings,
    Snapshot,
    forecast,
    plan,
)

Result = TypeVar("Result")

NODES, QUEUED, USERS, NOW = 1000, 10_000, 200, 100_000.0
TYPES = (
    ("NVIDIA H100 80GB HBM3", 81559),
    ("NVIDIA A100-SXM4-40GB", 40960),
    ("NVIDIA GeForce RTX 4090", 24564),
)


def some_job(rng: random.Random, job_id: int, *, all_different: bool) -> Job:
    gpus = rng.choice([1] * 12 + [2, 2, 4, 8])
    request = Request(
        nodes=rng.choice([1, 1, 2, 4]) if gpus == 8 else 1,
        gpus=gpus,
        vram_mb=rng.choice([None, None, 8192, 12288, 20480]) if gpus == 1 else None,
        cpus=gpus * rng.choice([2, 4, 8]),
        ram_mb=gpus * rng.choice([8192, 32768]) + (job_id % 20_000 if all_different else 0),
        gpu_types=rng.choice([(), (), (), ("h100",), ("h100", "a100")]),
    )
    p50_s = rng.lognormvariate(8, 1)
    return Job(
        job_id,
        request,
        user=f"user{rng.randrange(USERS)}",
        priority=rng.choice([30, 50, 50, 50]),
        submitted_s=NOW - rng.uniform(0, 7200),
        estimate=Estimate(p50_s, 3 * p50_s),
    )


def empty_fleet(rng: random.Random, *, all_different: bool) -> Snapshot:
    nodes = tuple(
        Node(f"node-{at:04}", 96, 786_432, tuple(Card(index, *TYPES[at % 3]) for index in range(8)))
        for at in range(NODES)
    )
    queued = tuple(some_job(rng, at, all_different=all_different) for at in range(QUEUED))
    return Snapshot(nodes, queued=queued, recent=tuple(job.request for job in queued[-500:]))


def started(job: Job, allocations: tuple[Allocation, ...], now: float) -> Running:
    """Every running job may be preempted by an urgent one, and by no other."""
    job = replace(job, preemptible=True, priority=max(job.priority, 50))
    return Running(job, allocations, now, remaining=job.estimate, estimated_s=now)


def full_fleet(rng: random.Random, *, all_different: bool) -> Snapshot:
    """Plan until nothing more starts, topping up the queue."""
    snapshot, next_id = empty_fleet(rng, all_different=all_different), QUEUED
    while starts := plan(replace(snapshot, settings=Settings(max_starts=QUEUED)), NOW, explain=()).starts:
        queued = {job.id: job for job in snapshot.queued}
        running = []
        for start in starts:
            running.append(started(queued.pop(start.job_id), start.allocations, NOW - 60))
        fresh = [some_job(rng, next_id + at, all_different=all_different) for at in range(len(starts))]
        snapshot = replace(snapshot, running=(*snapshot.running, *running), queued=(*queued.values(), *fresh))
        next_id += len(starts)
    return snapshot


class Stream:
    """A fleet over time. As in the control plane, what has not changed stays the same object."""

    def __init__(self, snapshot: Snapshot, rng: random.Random, *, all_different: bool) -> None:
        self.snapshot, self.now = snapshot, NOW
        self._rng, self._all_different = rng, all_different
        self._last_id = max(job.id for job in snapshot.queued)

    def round(self) -> Iterator[tuple[str, list[JobId]]]:
        """Apply one event after another, yielding its name and the ids of the new jobs."""
        yield "one submission", self._submit()
        self._exit([self._rng.choice(self.snapshot.running)])
        yield "one exit", []
        yield "a submission that preempts", self._submit(request=Request(gpus=4), priority=90)
        yield "a submission while victims stop", self._submit()
        self._exit([run for run in self.snapshot.running if run.stopping])
        yield "the victims' exit", []

    def commit(self, planned: Plan) -> None:
        """Apply the plan, and move the clock and every user's usage on."""
        snapshot, rng = self.snapshot, self._rng
        queued = {job.id: job for job in snapshot.queued}
        victims = {preemption.victim_id for preemption in planned.preemptions}
        running = [replace(run, stopping=True) if run.job.id in victims else run for run in snapshot.running]
        running += [
            started(queued.pop(start.job_id), start.allocations, self.now) for start in planned.starts
        ]
        usage = {f"user{at}": snapshot.usage.get(f"user{at}", 0) + rng.uniform(0, 80) for at in range(USERS)}
        self.snapshot = replace(snapshot, running=tuple(running), queued=tuple(queued.values()), usage=usage)
        self._new_readings([part for start in planned.starts for part in start.allocations])
        self.now += rng.uniform(0.1, 2)

    def _submit(self, **fields: object) -> list[JobId]:
        self._last_id += 1
        job = some_job(self._rng, self._last_id, all_different=self._all_different)
        job, snapshot = replace(job, submitted_s=self.now, **fields), self.snapshot
        recent = (*snapshot.recent[1:], job.request)
        self.snapshot = replace(snapshot, queued=(*snapshot.queued, job), recent=recent)
        return [job.id]

    def _exit(self, runs: list[Running]) -> None:
        snapshot, gone = self.snapshot, {run.job.id for run in runs}
        running = tuple(run for run in snapshot.running if run.job.id not in gone)
        requeued = [replace(run.job, queued_s=self.now) for run in runs if run.stopping]
        self.snapshot = replace(snapshot, running=running, queued=(*snapshot.queued, *requeued))
        self._new_readings([part for run in runs for part in run.allocations])

    def _new_readings(self, parts: list[Allocation]) -> None:
        names = {part.node for part in parts}
        nodes = tuple(
            replace(node, ram_available_mb=self._rng.randrange(700_000, 786_432))
            if node.name in names
            else node
            for node in self.snapshot.nodes
        )
        self.snapshot = replace(self.snapshot, nodes=nodes)


class Timings:
    """Wall and CPU milliseconds, by name."""

    def __init__(self) -> None:
        self._ms: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def time(self, name: str, action: Callable[[], Result]) -> Result:
        wall, cpu = time.perf_counter(), time.process_time()
        result = action()
        self._ms[name].append(((time.perf_counter() - wall) * 1000, (time.process_time() - cpu) * 1000))
        return result

    def print(self) -> None:
        print(f"  {'ms, median (p95)':44} {'wall':>17} {'CPU':>17}  runs")
        for name, times in self._ms.items():
            cells = [f"{median:.1f} ({p95:.1f})" for median, p95 in np.percentile(times, [50, 95], axis=0).T]
            print(f"  {name:44} {cells[0]:>17} {cells[1]:>17}  {len(times):4}")


def follow(stream: Stream, rounds: int, timings: Timings) -> None:
    """Time a kept planner after each event, and then `plan` on the snapshots of every tenth round."""
    planner, samples, starts, victims = Planner(), [], 0, 0
    stream.commit(planner.plan(stream.snapshot, stream.now, explain=()))
    for number in range(rounds):
        for event, new in stream.round():
            arguments = (stream.snapshot, stream.now, new)
            planned = timings.time(f"Planner after {event}", partial(planner.plan, *arguments))
            if number % 10 == 0:
                samples.append((event, arguments, planned))
            starts, victims = starts + len(planned.starts), victims + len(planned.preemptions)
            stream.commit(planned)
    print(f"  {rounds} rounds of events: {starts:,} starts and {victims:,} preemptions")
    for event, arguments, planned in samples:
        assert timings.time(f"plan after {event}", partial(plan, *arguments)) == planned


def measure(args: argparse.Namespace, *, all_different: bool) -> None:
    rng, timings = random.Random(1), Timings()
    full, empty = full_fleet(rng, all_different=all_different), empty_fleet(rng, all_different=all_different)
    if args.quotas:
        full = replace(full, quotas={"default": Quota(gpus=8 * NODES)})
    kinds = len({job.request for job in full.queued})
    print(f"{len(full.running):,} running, {len(full.queued):,} queued with {kinds:,} different requests")
    follow(Stream(full, rng, all_different=all_different), args.rounds, timings)
    if not args.events_only:
        for _ in range(5):
            timings.time("plan, every wait explained", partial(plan, full, NOW))
            timings.time(f"plan, empty fleet ({Settings().max_starts} starts)", partial(plan, empty, NOW))
        timings.time("forecast of every job", partial(forecast, full, NOW))
    timings.print()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=100, help="how many of each event")
    parser.add_argument("--quotas", action="store_true", help="put every job under a quota")
    parser.add_argument("--events-only", action="store_true", help="skip the slow passes and the forecast")
    args = parser.parse_args()
    measure(args, all_different=False)
    measure(args, all_different=True)


if __name__ == "__main__":
    main()
