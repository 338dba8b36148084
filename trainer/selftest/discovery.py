"""A child that finds the cards that torch can use, and says so if the driver has cards that torch lacks."""

import json
import os
import warnings
from typing import Any

import torch

from . import nvml
from .children import take_stdout


def discover() -> dict[str, Any]:
    is_simulated = bool(os.environ.get("GPUFLEET_SIMULATED"))
    cpu = "CPU (simulated card)" if is_simulated else "CPU"
    found: dict[str, Any] = {"cards": [], "cpu": cpu, "versions": {}, "problem": ""}
    if is_simulated or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return found
    # torch gives its reason for having no cards as a warning.
    with warnings.catch_warnings(record=True) as remarks:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found["cards"] = [torch.cuda.get_device_name(index) for index in range(count)]
    driver = nvml.read_driver()
    versions = {"driver": driver.version, "CUDA": torch.version.cuda}
    found["versions"] = {name: version for name, version in versions.items() if version}
    if not count and (driver.capabilities or driver.problem):
        said = [f"torch {torch.__version__} finds no card, so only the CPU was tested.", driver.problem]
        said += [str(remark.message) for remark in remarks]
        if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
            said.append(f"CUDA_VISIBLE_DEVICES is {chosen}.")
        found["problem"] = " ".join(filter(None, [*said, driver.advice()]))
    return found


if __name__ == "__main__":
    answers = take_stdout()
    print(json.dumps(discover()), file=answers)
