"""How long training stands still when one of three CPU ranks is killed, frozen or cut off.

python -m benchmarks.parallel_faults [--liveness 30s]

It needs root. Each rank has a network namespace, and each step sleeps 20 ms in place of computing
(emulation). The pause runs from the fault to rank 0's first committed update without the lost rank. The
model itself records which samples it was trained on, and whether any twice.
"""

import argparse
import signal
import tempfile
import time
from pathlib import Path

from tests.support.netns import Network
from tests.support.waiting import until
from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import Cluster

STRATEGIES = [("sync", "collective"), ("cadence", "collective"), ("async", "server")]
FAULTS = ["kill", "freeze", "cut off"]


def steps_since_regrouping(cluster: Cluster) -> list[int]:
    lines = cluster.metrics()
    regrouped = next((n for n, line in enumerate(lines) if line.get("lost_nodes")), len(lines))
    return [line["step"] for line in lines[regrouped:] if "loss" in line]


def one_run(fault: str, policy: str, backend: str, liveness: str) -> None:
    options = {"policy": policy, "backend": backend, "liveness": liveness, "min_nodes": 2, "epochs": 1}
    params = {"samples": 40_000, "dawdle_until": "measured"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(3) as network,
        Cluster(Path(folder), jobs.tally, 3, network=network, params=params, **options) as cluster,
    ):
        cluster.start()
        until(lambda: max(cluster.series("step"), default=0) >= 40, cluster.logs)
        struck_s = time.monotonic()
        if fault == "cut off":
            network.cut(2)
        else:
            cluster.signal_all(2, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        until(lambda: steps_since_regrouping(cluster), cluster.logs)
        pause_s = time.monotonic() - struck_s
        (cluster.folder / "measured").touch()
        once = jobs.each_sample_once(cluster.succeeds(0, 1))
    print(f"{fault:9}{policy:9}{backend:12}{pause_s:6.2f} s  each sample once: {once}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--liveness", default="30s")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    arguments = parser.parse_args()
    for fault in arguments.faults:
        for policy, backend in STRATEGIES:
            one_run(fault, policy, backend, arguments.liveness)


if __name__ == "__main__":
    main()
