"""Runs every batch script of tests/slurm on gpufleet and on Debian's Slurm, and prints where they differ.

    python -m benchmarks.sbatch [NAME...]

Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import difflib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.slurm import comparison
from tests.support.lab import Lab


def as_lines(outcome: object) -> list[str]:
    return json.dumps(outcome, indent=1).replace("\\n", "\n").splitlines()


def main() -> None:
    names = sys.argv[1:] or comparison.NAMES
    with tempfile.TemporaryDirectory() as top, Lab(Path(top, "lab")) as lab, ThreadPoolExecutor(1) as beside:
        of_slurm = beside.submit(comparison.on_slurm, names, Path(top, "slurm"))
        comparison.add_nodes(lab)
        ours, theirs = comparison.on_gpufleet(names, Path(top, "ours"), lab), of_slurm.result()
    unlike = [name for name in names if ours[name] != theirs[name]]
    for name in unlike:
        sides = as_lines(theirs[name]), as_lines(ours[name]), f"{name} on Slurm", f"{name} on gpufleet"
        print("\n".join(difflib.unified_diff(*sides, lineterm="")))
    jobs = sum(len(outcome["exit codes"]) for outcome in ours.values())
    print(f"{len(names) - len(unlike)} of {len(names)} scripts ({jobs} jobs) left the same files and codes.")
    sys.exit(bool(unlike))


if __name__ == "__main__":
    main()
