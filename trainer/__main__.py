"""`python -m trainer JOB_FILE` trains a job's adapter, with or without a fleet."""

import argparse
import os
import sys
from pathlib import Path

from gpufleet.errors import UserError
from gpufleet.jobfile import read_job_file

from .errors import TrainingError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer", description="Train a job's LoRA adapter.")
    parser.add_argument("job", type=Path, help="a job file of kind adapter")
    parser.add_argument("--out", type=Path, default=os.environ.get("GPUFLEET_OUTPUT_DIR", "adapter"))
    arguments = parser.parse_args()
    settings = read_job_file(arguments.job).adapter
    if settings is None:
        raise TrainingError(f"{arguments.job} is not of kind adapter.")
    # In a fleet, a relative path is in the job's working directory. Alone, it is beside the job file.
    base = Path() if "GPUFLEET_JOB_ID" in os.environ else arguments.job.parent
    dataset = base / settings.dataset
    if not dataset.is_file():
        raise TrainingError(
            f"adapter.dataset: {dataset} is not on this host. Upload it, or pin a node that has it."
        )
    # By default OpenMP's threads spin while they wait for each other. On a host where one of them must
    # share its core, that makes a step many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    print("Loading torch", flush=True)
    from .loop import train

    train(settings, dataset, arguments.out)


if __name__ == "__main__":
    try:
        main()
    except (TrainingError, UserError) as error:
        sys.exit(f"TrainingError: {'; '.join(str(error).splitlines())}")
