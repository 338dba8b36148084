"""The checks of training's results and memory. Each returns what it saw, or raises Failed."""

import contextlib
import gc
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from gpufleet.trainer_config import MARGIN, RUNTIME_MB, Question
from gpufleet.units import MIB

from ..adapters.base import has_bf16, load_base, load_outline
from ..adapters.data import Data
from ..adapters.estimate import estimate
from ..adapters.job_handles import STOPPED
from ..adapters.memory_tracker import MemoryTracker
from ..adapters.offload.choosing import load_to_fit
from .models import save_model, write_sums, write_texts
from .report import Failed, Skipped
from .runs import Run, allocated_peak_mb, train
from .stock import distance, train_with_peft

# Of what training changed. Rounding alone gives a hundredth of this, and a fault far more.
TOLERANCE = 5e-3
MEMORY_TOLERANCE = MARGIN - 1
# Large enough that the allocator's rounding and the libraries' workspaces don't count.
_WIDTHS = {"cpu": 128, "cuda": 512}
_LENGTHS = {"cpu": 64, "cuda": 512}
EXPERTS: dict[str, Any] = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def shared(device: torch.device, folder: Path) -> str:
    """Train unlike adapters over one base, and each alone with stock PEFT."""
    owns: list[dict[str, Any]] = [
        {"rank": 4},
        {"rank": 4, "lr": 1e-2, "batch_size": 5},
        {"rank": 16, "max_length": 48, "seed": 1, "target_modules": ["q_proj", "down_proj"]},
    ]
    usual = tiny_settings(folder)
    runs = [Run(folder / str(number), **usual | own) for number, own in enumerate(owns)]
    trained_on(device, *runs)
    outline, worst = load_outline(runs[0].config.settings), 0.0
    for run in runs:
        model = transformers.AutoModelForCausalLM.from_pretrained(usual["base_model"])
        stock = train_with_peft(model, run.config.settings, Data.of(run.config, outline), device)
        worst = max(
            worst, must_equal(run.weights, stock.weights, "An adapter of a shared run", "stock PEFT's")
        )
    return f"{len(runs)} adapters over one base are within {worst:.0e} of stock PEFT's, each trained alone."


def resume(device: torch.device, folder: Path) -> str:
    usual: dict[str, Any] = tiny_settings(folder) | {"steps": 10, "dropout": 0.1, "lr_schedule": "cosine"}
    whole = trained_on(device, Run(folder / "whole", **usual))
    trained_on(device, Run(folder / "parts", stop_at=4, **usual)).must_have_ended_with(STOPPED)
    again = trained_on(device, Run(folder / "parts", **usual))
    apart = must_equal(again.weights, whole.weights, "A resumed run", "an uninterrupted one")
    if "Resuming" not in again.log:
        raise Failed("A run that had been stopped started afresh, and not from its checkpoint.")
    return f"A run that was stopped and resumed {how_near(apart)} an uninterrupted one."


def memory(device: torch.device, folder: Path, precision: str) -> str:
    """Compare the estimate that sizes a job with the allocator's peak."""
    if device.type == "cuda" and precision == "bf16" and not has_bf16(device):
        raise Skipped("This card has no bf16.")
    if device.type == "cpu" and precision == "fp16":
        raise Skipped("It needs a card.")
    usual: dict[str, Any] = _long_settings(device, folder) | {"precision": precision}
    # The libraries make their workspaces at first use. Sizing counts those with the runtime.
    trained_on(device, Run(folder / "first", stop_at=1, **usual)).must_have_ended_with(STOPPED)
    gc.collect()
    run = Run(folder / "measured", **usual)
    answer = estimate(Question.about(run.config.settings, device.type, has_bf16(device)))
    said_mb, base = (
        answer.weights_mb + answer.adapter_mb + answer.activations_mb,
        load_base(run.config.settings, device),
    )
    real_mb = base.model.get_memory_footprint() / MIB + allocated_peak_mb(run, base)
    seen = (
        f"The estimate is {said_mb:,.1f} MiB, and the real peak {real_mb:,.1f}: {said_mb / real_mb - 1:+.1%}."
    )
    if abs(said_mb / real_mb - 1) > MEMORY_TOLERANCE:
        raise Failed(f"{seen} Sizing allows for {MEMORY_TOLERANCE:.0%}.")
    return seen


def out_of_memory(device: torch.device, folder: Path) -> str:
    """Train with room for half of a batch, and compare the result with that of a run with room to spare."""
    usual: dict[str, Any] = _long_settings(device, folder) | {"precision": "fp32"}
    roomy, tight = trained_on(device, Run(folder / "roomy", **usual)), Run(folder / "tight", **usual)
    answer = estimate(Question.about(tight.config.settings, device.type, has_bf16=False))
    room_mb, base = answer.adapter_mb + answer.activations_mb / 2, load_base(tight.config.settings, device)
    with _limited(device, room_mb) as (limit_mb, refusals):
        train([tight], base, limit_mb).must_have_ended_with(0)
    if not refusals[0]:
        raise Failed(f"A batch that needs {answer.activations_mb:,.0f} MiB was not held to {room_mb:,.0f}.")
    apart = must_equal(tight.weights, roomy.weights, "A run that ran out of memory", "one that didn't")
    how = "" if limit_mb else " (simulated, as the CPU's allocator has none)"
    return f"At a limit of {room_mb:,.0f} MiB{how}, batches were cut, with a result within {apart:.0e}."


def streamed(device: torch.device, folder: Path) -> str:
    """Stream a mixture of experts with the least room, through each tier, and compare with it in memory."""
    usual = tiny_settings(folder, "qwen3_moe", num_hidden_layers=4, **EXPERTS) | {"steps": 3}
    whole, worst = trained_on(device, Run(folder / "whole", **usual)), 0.0
    places = ["disk", "ram"] if device.type == "cuda" else ["disk"]
    for place in places:
        run = Run(folder / place, offload=place, **usual)
        base = load_to_fit(run.config.settings, load_outline(run.config.settings), device)
        base.keeps_weights = False
        train([run], base).must_have_ended_with(0)
        assert base.window
        if place == "ram" and not base.window.tiers.bytes_from_ram:
            raise Failed("No weights came from RAM, as this host has too little of it available.")
        worst = max(
            worst, must_equal(run.weights, whole.weights, f"A run streamed from {place}", "one in memory")
        )
    return (
        f"A mixture of experts streamed from {' and from '.join(places)} {how_near(worst)} its run in memory."
    )


@contextlib.contextmanager
def _limited(device: torch.device, room_mb: float) -> Iterator[tuple[int | None, list[int]]]:
    """Yield the trainer's limit, and a list that gets the number of refused allocations."""
    refusals = [0]
    if device.type == "cpu":
        with _Refusing(room_mb, refusals):
            yield None, refusals
        return
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()["num_ooms"]
    try:
        yield math.ceil(RUNTIME_MB["cuda"] + torch.cuda.memory_reserved() / MIB + room_mb), refusals
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    refusals[0] = torch.cuda.memory_stats()["num_ooms"] - before


class _Refusing(MemoryTracker):
    """Raises as a card's allocator does, when the tensors made under it outgrow their room."""

    def __init__(self, room_mb: float, refusals: list[int]) -> None:
        super().__init__()
        self._room, self._refusals = room_mb * MIB, refusals

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self.live, super().__torch_dispatch__(func, types, args, kwargs)
        if self.live > max(before, self._room):
            self._refusals[0] += 1
            raise torch.OutOfMemoryError("Out of memory, at a simulated limit")
        return result


def tiny_settings(folder: Path, architecture: str = "llama", **shape: Any) -> dict[str, Any]:
    model, data = save_model(folder / "model", architecture, **shape), write_sums(folder / "sums.jsonl")
    settings = {"steps": 6, "batch_size": 3, "lr": 3e-3, "precision": "fp32"}
    return {"base_model": str(model), "dataset": str(data), **settings}


def _long_settings(device: torch.device, folder: Path) -> dict[str, Any]:
    """Return settings for a model with grouped heads, and examples that all fill `max_length`."""
    width, length = _WIDTHS[device.type], _LENGTHS[device.type]
    shape: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": width // 64,
    }
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": width // 8}
    model = save_model(folder / "model", vocab_size=16 * width, **shape)
    data = write_texts(folder / "long.txt", 16, length, length)
    settings = {"steps": 2, "batch_size": 8, "max_length": length, "validation": 0}
    return {"base_model": str(model), "dataset": str(data), **settings}


def trained_on(device: torch.device, *runs: Run) -> Run:
    return train(runs, load_base(runs[0].config.settings, device))


def how_near(apart: float) -> str:
    return f"is within {apart:.0e} of" if apart else "equals"


def must_equal(
    weights: dict[str, torch.Tensor], reference: dict[str, torch.Tensor], what: str, of_what: str
) -> float:
    """Return the distance between two adapters, or raise Failed if rounding can't explain it."""
    apart = distance(weights, reference)
    if not apart < TOLERANCE:
        raise Failed(
            f"{what} differs from {of_what} by {apart:.1e} of what it learned, past {TOLERANCE:.0e}."
        )
    return apart
