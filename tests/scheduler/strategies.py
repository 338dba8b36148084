"""Random fleets and queues. Hypothesis picks a seed, which is far quicker than nested draws."""

import random
from dataclasses import replace

from hypothesis import strategies as st

from scheduler import POLICIES, Card, Estimate, Job, Node, Quota, Request, Settings, Snapshot, plan
from tests.scheduler.builders import DAY, GIB, HOUR, after

NOW = 3 * DAY
_CARDS = (("rtx-4090", 24564), ("NVIDIA A100-SXM4-40GB", 40960), ("t4", 15360), ("mystery", None))

rngs = st.integers(0, 2**32).map(random.Random)


def some_node(rng, name, troubled):
    def seldom(value, otherwise):
        return value if troubled and rng.random() < 0.12 else otherwise

    if rng.random() < 0.15:
        cards = [Card(0, "jetson-orin", 16 * GIB, unified=True)]
    else:
        kind, mixed = rng.choice(_CARDS[:3]), rng.random() < 0.3
        cards = [
            Card(
                2 * index,
                *(rng.choice(_CARDS) if mixed else kind),
                foreign_mb=seldom(rng.choice([300, 9000]), 0),
                unavailable=seldom("quarantined", ""),
            )
            for index in range(rng.choice([0, 1, 2, 2, 4]))
        ]
    return Node(
        name,
        cpus=rng.choice([None, 4, 16]),
        ram_mb=16 * GIB if cards and cards[0].unified else rng.choice([None, 16 * GIB, 64 * GIB]),
        cards=tuple(cards),
        ram_available_mb=seldom(6 * GIB, None),
        slots=rng.choice([None, None, 3]),
        labels=rng.choice([{}, {"room": "a"}]),
        unavailable=seldom("offline", ""),
        open_to=seldom(frozenset({"ann"}), None),
    )


def some_job(rng, job_id, now):
    gpus = rng.choice([0, 1, 1, 1, 1, 2, 4])
    vram_mb = rng.choice([None, None, 2 * GIB, 6 * GIB, 11 * GIB, 24 * GIB]) if gpus else None
    nodes = rng.choice([1] * 6 + [2, 3])
    request = Request(
        nodes=nodes,
        gpus=gpus,
        vram_mb=vram_mb,
        exclusive=bool(vram_mb) and rng.random() < 0.1,
        cpus=rng.choice([0.5, 1, 1, 3]),
        ram_mb=rng.choice([0, 0, 4 * GIB, 10 * GIB]),
        gpu_types=rng.choice([()] * 6 + [("a100",), ("t4", "4090")]) if gpus else (),
        labels=rng.choice([{}] * 8 + [{"room": "a"}]),
        node=rng.choice([None] * 8 + ["n0"]) if nodes == 1 else None,
    )
    p50_s = rng.choice([60, HOUR, 9 * HOUR])
    return Job(
        job_id,
        request,
        user=rng.choice(["ann", "bob", "cy"]),
        project=rng.choice(["default", "capped"]),
        priority=rng.choice([10, 50, 50, 90]),
        preemptible=rng.random() < 0.5,
        submitted_s=now - rng.choice([0, 0, 60, HOUR, 2.5 * DAY]),
        time_limit_s=rng.choice([None, None, 2 * HOUR]),
        estimate=rng.choice(
            [None, Estimate(p50_s, 2 * p50_s, speed=rng.choice([None, 1.0]) if gpus else None)]
        ),
    )


def some_fleet(rng, *, troubled):
    count = rng.choice([1, 2, 3, 4, 5, 24])
    return tuple(some_node(rng, f"n{at}", troubled) for at in range(count))


def some_snapshot(rng):
    """A fleet with troubles, filled by an earlier plan, and a queue."""
    nodes, then = some_fleet(rng, troubled=True), NOW - 600
    state = Snapshot(
        nodes,
        queued=tuple(some_job(rng, at, then) for at in range(rng.randint(0, 4 * len(nodes)))),
        usage={"ann": rng.choice([0, 1e6])},
        quotas=rng.choice([{}, {"capped": Quota(gpus=2.5, cpus=6, ram_mb=20 * GIB, jobs=4)}]),
        settings=Settings(policy=rng.choice(list(POLICIES)), reservations=rng.choice([1, 1, 3])),
    )
    state = after(state, plan(state, then, explain=()), then)
    return replace(
        state,
        running=tuple(replace(run, stopping=rng.random() < 0.05) for run in state.running),
        queued=tuple(some_job(rng, 1000 + at, NOW) for at in range(rng.randint(1, 14))),
    )
