"""`python -P -m trainer.parallel JOB_FILE` runs one node of a ddp job, with or without a fleet."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpufleet.ddp_spec import DdpSpec
from gpufleet.errors import InvalidInput, UserError
from gpufleet.textfiles import decode, load_document

from ..errors import TrainingError
from .entry import load_entry


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.parallel", description="Train a ddp job.")
    parser.add_argument("job", type=Path, help="a job file of kind ddp")
    parser.add_argument("--out", type=Path, help="the folder for model.safetensors (default: output)")
    arguments = parser.parse_args()
    job = _read(arguments.job)
    spec = _spec_of(job)
    if (entry := spec.entry) is None:
        raise TrainingError("ddp.entry is missing. Name a function, such as model.py:build.")
    out = (arguments.out or Path(os.environ.get("GPUFLEET_OUTPUT_DIR") or "output")).absolute()
    # In a fleet, the worker has chosen the working directory. Alone, `code` is beside the job file.
    code = arguments.job.parent / str(job.get("code"))
    if "GPUFLEET_JOB_ID" not in os.environ and "code" in job and code.is_dir():
        os.chdir(code)
    # OpenMP's threads spin while they wait, which starves the threads that exchange tensors.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    print("Loading torch", flush=True)
    from .node import run_node

    return run_node(lambda params: load_entry(entry)(params), spec, out=out)


def _read(path: Path) -> dict[str, Any]:
    try:
        job = load_document(decode(path.read_bytes()))
    except OSError as error:
        raise TrainingError(f"Can't read {path}: {error.strerror}.") from None
    if not isinstance(job, dict) or not isinstance(job.get("ddp"), dict):
        raise TrainingError(f"{path} has no ddp section.")
    return job


def _spec_of(job: dict[str, Any]) -> DdpSpec:
    # What is free on a shared card is other jobs' to take.
    shares_card = isinstance(job.get("resources"), dict) and job["resources"].get("vram")
    try:
        return DdpSpec.model_validate(({"vram_pool": False} if shares_card else {}) | job["ddp"])
    except ValidationError as error:
        raise InvalidInput.from_pydantic(error.errors(), within="ddp") from None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (TrainingError, UserError) as error:
        sys.exit(f"TrainingError: {'; '.join(str(error).splitlines())}")
