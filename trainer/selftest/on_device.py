"""A child that runs checks on one device.

python -m trainer.selftest.on_device DEVICE CHECK...
"""

import gc
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..runtime import prepare
from .children import outcome, take_stdout

with prepare():
    import torch

from . import nvml
from .report import Failed


def run_check(name: str, device: torch.device, folder: Path) -> str | dict[str, Any]:
    if name == "torch":
        return _computes(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        gc.collect()
        torch.cuda.empty_cache()
    if name == "nvml":
        return nvml.check(device)
    # Only here, so that a broken transformers or PEFT fails the checks that need them.
    from . import speed, training

    checks: dict[str, Callable[[torch.device, Path], str | dict[str, Any]]] = {
        "shared": training.shared,
        "resume": training.resume,
        **{f"memory-{one}": partial(training.memory, precision=one) for one in ("fp32", "bf16", "fp16")},
        "out-of-memory": training.out_of_memory,
        "streamed": training.streamed,
        "speed": speed.check,
    }
    (folder / name).mkdir()
    return checks[name](device, folder / name)


def _computes(device: torch.device) -> str:
    """Check a matrix product against the CPU's in double precision."""
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    try:
        there = matrix.to(device)
        product = (there @ there).relu().cpu()
    except RuntimeError as error:
        raise Failed(f"{str(error).splitlines()[0]}. {nvml.read_driver().advice()}") from None
    exact = (matrix.double() @ matrix.double()).relu()
    wrong = float((product - exact).norm() / exact.norm())
    if not wrong < 1e-3:
        raise Failed(f"A matrix product is wrong by {wrong:.1e} of its size.")
    if device.type == "cpu":
        return f"A matrix product is right. Threads: {torch.get_num_threads()}."
    card = torch.cuda.get_device_properties(device)
    return f"A matrix product is right on {card.name}, of compute capability {card.major}.{card.minor}."


def main() -> None:
    answers, device = take_stdout(), torch.device(sys.argv[1])
    for name in sys.argv[2:]:
        print(json.dumps(outcome(partial(run_check, name, device, Path.cwd()))), file=answers)


if __name__ == "__main__":
    main()
