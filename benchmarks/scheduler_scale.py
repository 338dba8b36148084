"""Planning time with 1,000 nodes, 8,000 cards and 10,000 queued jobs, from the snapshot to the plan.

python benchmarks/scheduler_scale.py [--repeats 9]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from scheduler import Card, Estimate, Job, Node, Request, Running, Settings, Snapshot, forecast, plan

NODES, QUEUED, NOW = 1000, 10_000, 100_000.0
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
        user=f"user{rng.randrange(200)}",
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


def full_fleet(rng: random.Random, *, all_different: bool) -> Snapshot:
    """Planned until nothing more starts, with the queue topped up."""
    snapshot, next_id = empty_fleet(rng, all_different=all_different), QUEUED
    while starts := plan(replace(snapshot, settings=Settings(max_starts=QUEUED)), NOW, explain=()).starts:
        queued = {job.id: job for job in snapshot.queued}
        running = []
        for start in starts:
            job = queued.pop(start.job_id)
            running.append(Running(job, start.allocations, NOW - 60, remaining=job.estimate))
        fresh = [some_job(rng, next_id + at, all_different=all_different) for at in range(len(starts))]
        snapshot = replace(snapshot, running=(*snapshot.running, *running), queued=(*queued.values(), *fresh))
        next_id += len(starts)
    return snapshot


def report(name: str, action: Callable[[], object], repeats: int) -> None:
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        action()
        walls.append((time.perf_counter() - wall) * 1000)
        cpus.append((time.process_time() - cpu) * 1000)
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(f"  {name:38} {wall:6.0f} ms wall (worst {max(walls):.0f}), {cpu:.0f} ms CPU")


def measure(repeats: int, *, all_different: bool) -> None:
    rng = random.Random(1)
    full, empty = full_fleet(rng, all_different=all_different), empty_fleet(rng, all_different=all_different)
    kinds = len({job.request for job in full.queued})
    print(f"{len(full.running):,} running, {len(full.queued):,} queued with {kinds:,} different requests")
    new = some_job(rng, 10**6, all_different=all_different)
    submitted = replace(full, queued=(*full.queued, new))
    leaving = next(run for run in full.running if run.job.request.gpus == 4)
    exited = replace(full, running=tuple(run for run in full.running if run is not leaving))
    preemptible = tuple(
        replace(run, job=replace(run.job, preemptible=True, priority=50)) for run in full.running
    )
    urgent = replace(
        full, running=preemptible, queued=(*full.queued, replace(new, request=Request(gpus=4), priority=90))
    )
    assert plan(exited, NOW, explain=()).starts and plan(urgent, NOW, explain=()).preemptions
    report("after one submission", lambda: plan(submitted, NOW, explain=[new.id]), repeats)
    report("after one exit", lambda: plan(exited, NOW, explain=()), repeats)
    report("after a submission that preempts", lambda: plan(urgent, NOW, explain=[new.id]), repeats)
    report("full pass, every wait explained", lambda: plan(exited, NOW), repeats)
    report(f"full pass, empty fleet ({Settings().max_starts} starts)", lambda: plan(empty, NOW), repeats)
    report("forecast of every job", lambda: forecast(full, NOW), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    measure(repeats, all_different=False)
    measure(repeats, all_different=True)


if __name__ == "__main__":
    main()
