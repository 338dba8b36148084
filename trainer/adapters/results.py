"""A run's opening and closing log lines, its summary and the weights it keeps, on one GPU or several."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import TrainerConfig

from ..errors import TrainingError
from ..parallel.best import Best
from .lora import Lora
from .objectives import FIGURES


def opening_notes(config: TrainerConfig, lora: Lora) -> list[str]:
    """Return lines for the log on what is trained, and what is not."""
    notes = list(lora.targets.notes)
    if config.settings.method == "dpo":
        reference = (
            "the adapter that it goes on from" if config.start_from else "the base with the adapter off"
        )
        notes.append(f"DPO's reference is {reference}.")
    return notes


def best_for(settings: AdapterSpec, held_out_count: int) -> Best | None:
    """Return an empty record of the best step, if the job asks to keep that."""
    if settings.keep != "best":
        return None
    if not held_out_count:
        raise TrainingError(
            "adapter.keep: best goes by validation loss, and the data is too small for any to be held out. "
            "Set adapter.validation or adapter.eval_dataset, or use keep: last."
        )
    return Best()


def conclude(
    lora: Lora,
    settings: AdapterSpec,
    steps: int,
    ends: Mapping[str, Mapping[str, Sequence[float]]],
    validation: Mapping[str, float],
    best: Best | None,
) -> dict[str, Any]:
    """Put the weights that are to be kept into `lora`, and return the run's figures.

    `ends` has each figure's values over the "first" and the "last" steps; `validation` is the last one.
    """
    kept_step = steps
    if best and best.weights:
        lora.load_state_dict(best.weights)
        kept_step, validation = best.step, best.figures
    results: dict[str, Any] = {"steps": steps, "kept_step": kept_step}
    for name in FIGURES if settings.method == "dpo" else FIGURES[:1]:
        for end, series in ends.items():
            results[f"{end}_{name}"] = statistics.mean(series[name]) if series.get(name) else None
        results[f"val_{name}"] = validation.get(name)
    return results


def in_words(results: Mapping[str, Any]) -> str:
    """Return the log's closing line."""
    said = "Saved the adapter."
    if results["first_loss"] is not None:
        said += " Its loss went from {first_loss:.3f} to {last_loss:.3f}."
    if results.get("first_reward_margin") is not None:
        said += " Its reward margin went from {first_reward_margin:.3f} to {last_reward_margin:.3f}."
    if results["kept_step"] != results["steps"]:
        said += (
            " Its weights are those of step {kept_step}, which had the best validation loss, {val_loss:.4f}."
        )
    return said.format(**results)
