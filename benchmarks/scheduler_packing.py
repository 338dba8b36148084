"""Card share allocated once requests reach 130% of the fleet, on each openb job list.

python benchmarks/scheduler_packing.py TRACES [--policy P] [--seeds 1 2 3]
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from scheduler import POLICIES, Settings
from scheduler.sim.pack import allocated_share, pack
from scheduler.sim.traces import TraceJob, read_jobs, read_nodes

LOAD = 1.3


def cards(job: TraceJob) -> float:
    return job.work.request.gpus * (job.work.request.gpu_fraction or 1)


def arpeer_losses(jobs: list[TraceJob], capacity: int, seed: int) -> list[TraceJob]:
    """The list shuffled, then random copies, cut where requests reach the load."""
    rng = random.Random(seed)
    shuffled = iter(rng.sample(jobs, len(jobs)))
    chosen, asked = [], 0.0
    while asked < LOAD * capacity:
        chosen.append(next(shuffled, None) or rng.choice(jobs))
        asked += cards(chosen[-1])
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="folder with openb_nodes.csv and openb_jobs_*.csv")
    parser.add_argument("--policy", choices=POLICIES, default=Settings().policy)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    nodes = read_nodes(args.traces / "openb_nodes.csv")
    capacity = sum(len(node.cards) for node in nodes)
    for path in sorted(args.traces.glob("openb_jobs_*.csv")):
        jobs, shares = read_jobs(path, timed=False), []
        wall, cpu = time.perf_counter(), time.process_time()
        for seed in args.seeds:
            shares.append(
                allocated_share(nodes, pack(nodes, arpeer_losses(jobs, capacity, seed), args.policy))
            )
        wall, cpu = (time.perf_counter() - wall) / len(shares), (time.process_time() - cpu) / len(shares)
        each = ", ".join(f"{share:.2%}" for share in shares)
        print(
            f"{path.stem:24} {statistics.mean(shares):.2%} ({each})  {wall:.1f} s wall, {cpu:.1f} s CPU a run"
        )


if __name__ == "__main__":
    main()
