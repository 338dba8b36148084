"""A child that trains a small model with a rank on each card, or two on the CPU, and checks it against one.

python -m trainer.selftest.collectives DEVICE,DEVICE...
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gpufleet.ddp_spec import DdpSpec

from ..errors import TrainingError
from ..parallel.node import run_node
from .children import outcome, take_stdout
from .report import Failed

_STEPS, _BATCH, _WIDTH, _LR = 3, 4, 512, 0.1
# Each takes another collective: an all-reduce, an all-to-all and an all-gather.
_WAYS: list[tuple[dict[str, Any], float]] = [
    ({"compression": "none"}, 1e-3),
    ({"compression": "bf16"}, 0.03),
    ({"compression": "topk", "topk_ratio": 1}, 1e-3),
]


def check(devices: list[str], folder: Path) -> str:
    """Check each kind of exchange. The ranks are forked, so this process must not have computed anything."""
    on_cpu = devices == ["cpu"]
    ranks = 2 if on_cpu else len(devices)
    os.environ["PET_NPROC_PER_NODE"] = str(ranks)
    os.environ.update({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    for way, tolerance in _WAYS:
        spec = DdpSpec.model_validate({"steps": _STEPS, "batch_size": _BATCH, "backend": "collective", **way})
        try:
            code = run_node(partial(_build, ranks), spec, partial(_compare, ranks, tolerance), folder)
        except TrainingError as error:
            raise Failed(f"With compression: {way['compression']}: {error}") from None
        if code:
            raise Failed("The ranks were stopped.")
    over = "gloo" if on_cpu else "NCCL"
    who = (
        f"{ranks} ranks over {over} train"
        if ranks > 1
        else f"One rank over {over}, as there is one card, trains"
    )
    return f"{who} as one process does, by all-reduce, all-to-all and all-gather."


def _problem(ranks: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """Return a model, and samples that make one global batch, so that their order doesn't matter."""
    torch.manual_seed(0)
    return torch.nn.Linear(_WIDTH, _WIDTH), torch.randn(ranks * _BATCH, _WIDTH)


def _loss(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(batch), batch)


def _build(ranks: int, _: dict[str, Any]) -> dict[str, Any]:
    model, samples = _problem(ranks)
    return {"model": model, "dataset": samples, "loss": _loss, "optimizer": partial(torch.optim.SGD, lr=_LR)}


def _compare(ranks: int, tolerance: float, trained: torch.nn.Module, _: Path) -> None:
    def flat(model: torch.nn.Module) -> torch.Tensor:
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()

    alone, samples = _problem(ranks)
    first, optimizer = flat(alone), torch.optim.SGD(alone.parameters(), lr=_LR)
    for _step in range(_STEPS):
        optimizer.zero_grad()
        _loss(alone, samples).backward()
        optimizer.step()
    apart = float((flat(trained) - flat(alone)).norm() / (flat(alone) - first).norm())
    if not apart < tolerance:
        raise TrainingError(f"the result differs from one process's by {apart:.1e} of what it learned.")


if __name__ == "__main__":
    answers = take_stdout()
    # The first optimizer imports this, which takes seconds. Here that happens once, and not in each rank.
    import torch._dynamo

    print(json.dumps(outcome(partial(check, sys.argv[1].split(","), Path.cwd()))), file=answers)
