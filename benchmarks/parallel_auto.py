"""Time to a target loss for `policy: auto`, for fixed settings, and for the faster rank alone.

python -m benchmarks.parallel_auto [--models small] [--apart 1 10] [--links fast] [--seed 0]

It needs root, cgroup v1's CPU controller and two idle cores. A CPU quota stands in for a slower card, and two
network namespaces capped by `tc tbf` for a slow link. The clock starts when every rank has built its model,
so it includes all that auto measures. The loss is the mean over the last fifth of the samples that one rank
needs. The target comes within the first epoch, so that is a loss on unseen data.
"""

import argparse
import contextlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.parallel_common import example, keep_freed_memory, on_own_core
from benchmarks.parallel_mixed import cpu_quota
from gpufleet.describe_parallel import auto_way
from gpufleet.injob import report
from gpufleet.schemas.parallel import AutoChoice
from tests.support.netns import Network
from tests.trainer.parallel.cluster import Cluster
from trainer.parallel import metrics
from trainer.parallel.node import run_node

BATCH_SIZE = 4
LINKS_MBIT = {"fast": None, "100": 100}
FIXED: dict[str, dict[str, Any]] = {
    "sync": {},
    "cadence": {"policy": "cadence"},
    "async bf16": {"policy": "async", "backend": "server", "compression": "bf16", "max_anchor": 20},
    "cadence topk": {"policy": "cadence", "compression": "topk", "topk_ratio": 0.1, "max_anchor": 40},
}
POLL_S = 0.25


@dataclass(frozen=True)
class Model:
    params: dict[str, Any]
    target: float
    mean_over: int
    """Samples."""


MODELS = {
    "small": Model({"width": 64, "depth": 2, "lr": 4e-3}, 2.12, 900),
    "large": Model({"width": 128, "depth": 4, "lr": 2e-3}, 2.48, 300),
}


@dataclass(frozen=True)
class Outcome:
    seconds: float
    """Infinite for a run that was stopped because it was beaten."""
    samples: float
    account: dict[str, Any]
    log: str = ""


def build(quota: Path | None, params: dict[str, Any]) -> dict[str, Any]:
    keep_freed_memory()
    built = example("language", params) | {"eval_dataset": None}
    metrics.write_line = lambda **line: report(at_s=time.monotonic(), **line)
    node, folder = os.environ["NODE_RANK"], Path(os.environ["SHARED_FOLDER"])
    if quota and node == "1":
        (quota / "cgroup.procs").write_text(str(os.getpid()))
    (folder / f"built-{node}").write_text(str(time.monotonic()))
    return built


def crossing(
    points: list[dict[str, float]], global_batch: int, began_s: float, model: Model
) -> tuple[float, float]:
    """Return the seconds and the samples after which the running mean of the loss is first at the target."""
    samples = np.array([0, *(point["step"] * global_batch for point in points)])
    sums = np.cumsum([0, *np.diff(samples) * [point["loss"] for point in points]])
    ends = np.arange(model.mean_over, samples[-1] + 1)
    means = (
        np.interp(ends, samples, sums) - np.interp(ends - model.mean_over, samples, sums)
    ) / model.mean_over
    if not len(reached := ends[means <= model.target]):
        return math.inf, samples[-1]
    times_s = [0, *(point["at_s"] - began_s for point in points)]
    return float(np.interp(reached[0], samples, times_s)), reached[0]


def race(
    model: Model, nodes: int, quota: Path | None, beat: Outcome | None = None, **options: Any
) -> Outcome:
    """Train until the target is reached, or until `beat` can't be beaten."""
    options = {
        "params": model.params,
        "batch_size": BATCH_SIZE,
        "run": partial(on_own_core, run_node),
    } | options
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder), partial(build, quota), nodes, **options) as cluster,
    ):
        cluster.start()
        while True:
            time.sleep(POLL_S)
            assert "TrainingError" not in cluster.log() and "Trained for" not in cluster.log(), cluster.logs()
            if not (points := cluster.metrics("loss")):
                continue
            began_s = max(float(path.read_text()) for path in Path(folder).glob("built-*"))
            seconds, samples = crossing(points, nodes * options["batch_size"], began_s, model)
            elapsed_s = points[-1]["at_s"] - began_s
            # A run that has had a third of the time, and has seen under a sixth of the samples, is hopeless.
            is_beaten = beat and (
                elapsed_s > beat.seconds
                or (elapsed_s > beat.seconds / 3 and samples / elapsed_s < beat.samples / beat.seconds / 2)
            )
            if seconds < math.inf or is_beaten:
                return Outcome(seconds, samples, cluster.account(), cluster.log())


@contextlib.contextmanager
def slowed(times: int, model: Model) -> Iterator[tuple[Path | None, float]]:
    """Yield a control group that slows a rank so many times, and by how much it was then seen to."""
    if times == 1:
        yield None, 1.0
        return
    with cpu_quota(times, period_us=4000 * times) as quota:

        def ratio() -> float:
            brief = Outcome(2.5, 0, {})
            fast, slow = race(model, 2, quota, brief, policy="cadence", anchor=5, max_anchor=5).account[
                "ranks"
            ]
            return float(fast["samples_per_s"] / slow["samples_per_s"])

        file = quota / "cpu.cfs_quota_us"
        file.write_text(str(round(int(file.read_text()) * ratio() / times)))
        yield quota, ratio()


def best_alone(model: Model, seed: int) -> Outcome:
    """Time the faster rank alone, at its own batch and at the global batch, and take the better."""
    whole = race(model, 1, None, seed=seed, batch_size=2 * BATCH_SIZE)
    return min(whole, race(model, 1, None, whole, seed=seed), key=lambda outcome: outcome.seconds)


def one_case(model: Model, quota: Path | None, network: Network, seed: int) -> tuple[float, float]:
    """Print a case's times. Return auto's time over the best other's, and over that of the rank alone."""
    run = partial(race, model, quota=quota, network=network, seed=seed)
    best = alone = best_alone(model, seed)
    auto = run(nodes=2, policy="auto")
    chose = auto_way(AutoChoice(**auto.account["auto"]))
    print(f"  auto {auto.seconds:.2f} s, {auto.samples} samples: {chose}")
    for line in auto.log.splitlines():
        if "auto chose" in line:
            print(f"    {line}")
    print(f"  alone {alone.seconds:.2f} s, {alone.samples} samples")
    for name, options in FIXED.items():
        fixed = run(nodes=2, beat=best, **options)
        said = f"{fixed.seconds:.2f} s, {fixed.samples} samples" if fixed.seconds < math.inf else "beaten"
        print(f"  {name} {said}", flush=True)
        best = min(best, fixed, key=lambda outcome: outcome.seconds)
    return auto.seconds / best.seconds, auto.seconds / alone.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--apart", nargs="+", type=int, default=[1, 3, 10])
    parser.add_argument("--links", nargs="+", choices=LINKS_MBIT, default=list(LINKS_MBIT))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    results = []
    for name, times in itertools.product(arguments.models, arguments.apart):
        with slowed(times, MODELS[name]) as (quota, seen):
            for link in arguments.links:
                print(f"{name} model, ranks {seen:.1f} times apart, link {link}", flush=True)
                with Network(2, rate_mbit=LINKS_MBIT[link]) as network:
                    results.append(one_case(MODELS[name], quota, network, arguments.seed))
                print(
                    "  auto takes {:.2f} of the best time, and {:.2f} of the rank alone".format(*results[-1])
                )
    near, safe = sum(best <= 1.15 for best, _ in results), sum(alone <= 1.05 for _, alone in results)
    print(f"Of {len(results)} cases, {near} are within 1.15 of the best, and {safe} within 1.05 of alone.")


if __name__ == "__main__":
    main()
