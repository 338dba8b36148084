"""Run-time estimates against jobd's rule.

python benchmarks/scheduler_prediction.py TRACE...
"""

import argparse
import time
from pathlib import Path

from scheduler.sim.predict import PREDICTORS, accuracy, predict
from scheduler.sim.traces import read_jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    for path in parser.parse_args().traces:
        jobs = read_jobs(path, timed=True)
        for policy in PREDICTORS:
            wall, cpu = time.perf_counter(), time.process_time()
            scores = accuracy(jobs, predict(jobs, policy))
            assert scores, "no job has both an estimate and a duration"
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(
                f"{path.name:22} {policy:8} within 2x {scores.within_2x:.1%}  "
                f"under p90 {scores.under_p90:.1%}  pinball {scores.pinball:.4f}  "
                f"{wall:.1f} s wall, {cpu:.1f} s CPU"
            )


if __name__ == "__main__":
    main()
