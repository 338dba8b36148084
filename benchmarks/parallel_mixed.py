"""Two single-threaded CPU ranks on the digits example, one slowed 3 times, beside stock DDP.

python -m benchmarks.parallel_mixed [--seeds 0 1 2]

It needs root, cgroup v1's CPU controller and two idle cores. A CPU quota stands in for a slower card.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.parallel_common import Result, example, measure, ours, stock, two_nodes
from gpufleet.cgroupfs import own_group
from gpufleet.ddp_spec import DdpSpec
from tests.support.waiting import until
from trainer.parallel.job import Job

SLOWDOWN = 3
BATCH_SIZE = 64
APART_S = 3
# Short beside a step, so that a rank is slow all through one. Shorter still, and the switching costs a lot.
PERIOD_US = 12_000


@contextlib.contextmanager
def cpu_quota(times: int = SLOWDOWN, period_us: int = PERIOD_US) -> Iterator[Path]:
    group = own_group("cpu")
    if group is None or group.version != 1:
        raise SystemExit("This needs cgroup v1's CPU controller.")
    folder = group.folder / f"gpufleet-benchmark-{os.getpid()}"
    folder.mkdir()
    try:
        (folder / "cpu.cfs_period_us").write_text(str(period_us))
        (folder / "cpu.cfs_quota_us").write_text(str(period_us // times))
        yield folder
    finally:
        until(lambda: not (folder / "tasks").read_text(), "the killed ranks to leave their group")
        folder.rmdir()


def apart(build: Callable[..., Any], spec: DdpSpec) -> int:
    """Train both ranks at once, exchanging nothing, and print each one's steps a second."""
    job = Job.from_built(build(spec.params))
    optimizer = job.make_optimizer(list(job.model.parameters()))
    dist.init_process_group("gloo", rank=int(os.environ["NODE_RANK"]), world_size=2)
    dist.barrier()
    times_s: list[float] = []
    while not times_s or times_s[-1] < times_s[0] + APART_S:
        job.loss(job.model, next(iter(DataLoader(job.dataset, spec.batch_size)))).backward()
        optimizer.step()
        optimizer.zero_grad()
        times_s.append(time.monotonic())
    print((len(times_s) - 1) / (times_s[-1] - times_s[0]), flush=True)
    dist.barrier()
    os._exit(0)


def slowdown(quota: Path) -> float:
    with two_nodes("digits", apart, quota, batch_size=BATCH_SIZE) as cluster:
        assert cluster.exit_codes() == [0, 0], cluster.logs()
        return float(cluster.last_line(0)) / float(cluster.last_line(1))


def calibrate(quota: Path) -> None:
    """Adjust the CPU quota to slow a rank three times. Throttling has a cost, so a third is too little."""
    file = quota / "cpu.cfs_quota_us"
    file.write_text(str(round(int(file.read_text()) * slowdown(quota) / SLOWDOWN)))


def one_seed(seed: int, epochs: int, quota: Path) -> dict[str, Result]:
    run = partial(measure, "digits", seed=seed, epochs=epochs, batch_size=BATCH_SIZE)
    return {
        "mixed: sync": run(ours, slowed_by=quota),
        "mixed: stock": run(stock, slowed_by=quota),
        "mixed: cadence": run(ours, slowed_by=quota, policy="cadence"),
        "equal: stock": run(stock),
        "equal: sync": run(ours),
    }


def show(runs: list[dict[str, Result]], ratio: float) -> None:
    seconds, ceiling = {name: fmean(run[name].seconds for run in runs) for name in runs[0]}, (ratio + 1) / 2
    print(f"The slow rank is {ratio:.2f} times slower, so the ceiling is {ceiling:.2f} times stock DDP.")
    for name, taken_s in seconds.items():
        line = f"{name:16}{taken_s:6.2f} s  accuracy {fmean(r[name].quality['accuracy'] for r in runs):.2%}"
        ranks, _, policy = name.partition(": ")
        if policy != "stock":
            gain = seconds[f"{ranks}: stock"] / taken_s
            line += f"  {gain:.3f} times stock" + f", {gain / ceiling:.0%} of the ceiling" * (
                ranks == "mixed"
            )
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    example("digits", {})  # Downloads the data before anything is timed.
    runs, ratios = [], []
    with cpu_quota() as quota:
        calibrate(quota)
        for seed in arguments.seeds:
            before = slowdown(quota)
            runs.append(one_seed(seed, arguments.epochs, quota))
            ratios.append(fmean([before, slowdown(quota)]))
            print(f"\nSeed {seed}")
            show(runs[-1:], ratios[-1])
    print("\nMean")
    show(runs, fmean(ratios))


if __name__ == "__main__":
    main()
