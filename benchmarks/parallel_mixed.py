"""Two single-threaded CPU ranks on the digits example, one held to a third of a core, beside stock DDP.

python -m benchmarks.parallel_mixed [--seeds 0 1 2]

It needs root, cgroup v1's CPU controller and two idle cores. A CPU quota stands in for a slower card.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.parallel_common import Result, example, measure, ours, stock
from gpufleet.cgroupfs import own_group

SLOWDOWN = 3
# The shortest that the kernel allows, so that a rank is slow all through a step and can't save up for one.
QUOTA_US = 1000


@contextlib.contextmanager
def cpu_quota() -> Iterator[Path]:
    group = own_group("cpu")
    if group is None or group.version != 1:
        raise SystemExit("This needs cgroup v1's CPU controller.")
    folder = group.folder / f"gpufleet-benchmark-{os.getpid()}"
    folder.mkdir()
    try:
        (folder / "cpu.cfs_period_us").write_text(str(SLOWDOWN * QUOTA_US))
        (folder / "cpu.cfs_quota_us").write_text(str(QUOTA_US))
        yield folder
    finally:
        folder.rmdir()


def one_seed(seed: int, epochs: int, quota: Path) -> dict[str, Result]:
    common = {"seed": seed, "epochs": epochs, "batch_size": 64}
    briefly = common | {"epochs": 1}
    return {
        "fast rank alone, 1 epoch": measure("digits", stock, 1, **briefly),
        "slow rank alone, 1 epoch": measure("digits", stock, 1, slowed_by=quota, **briefly),
        "mixed: stock": measure("digits", stock, slowed_by=quota, **common),
        "mixed: sync": measure("digits", ours, slowed_by=quota, **common),
        "mixed: cadence": measure("digits", ours, slowed_by=quota, policy="cadence", **common),
        "equal: stock": measure("digits", stock, **common),
        "equal: sync": measure("digits", ours, **common),
    }


def show(runs: list[dict[str, Result]], epochs: int) -> None:
    seconds = {name: fmean(run[name].seconds for run in runs) for name in runs[0]}
    fast_s, slow_s = seconds["fast rank alone, 1 epoch"], seconds["slow rank alone, 1 epoch"]
    ratio = slow_s / fast_s
    print(f"The slow rank is {ratio:.2f} times slower; the ceiling is {(ratio + 1) / 2:.2f} times stock DDP.")
    for name, taken_s in seconds.items():
        line = f"{name:26}{taken_s:6.2f} s  accuracy {fmean(r[name].quality['accuracy'] for r in runs):.2%}"
        ranks, _, policy = name.partition(": ")
        if policy in ("sync", "cadence"):
            gain = seconds[f"{ranks}: stock"] / taken_s
            line += f"  {gain:.3f} times stock"
            if ranks == "mixed":
                line += f", {gain / ((ratio + 1) / 2):.0%} of that ceiling;"
                line += f" {epochs * fast_s / taken_s / (1 + 1 / ratio):.0%} of both ranks' speeds alone"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    example("digits", {})  # Downloads the data before anything is timed.
    runs = []
    with cpu_quota() as quota:
        for seed in arguments.seeds:
            runs.append(one_seed(seed, arguments.epochs, quota))
            print(f"\nSeed {seed}")
            show(runs[-1:], arguments.epochs)
    print("\nMean")
    show(runs, arguments.epochs)


if __name__ == "__main__":
    main()
