"""Loads a base for training on one device: whole if it fits, and else streamed."""

import torch

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import RUNTIME_MB, Question
from gpufleet.units import MIB

from ...errors import TrainingError
from ...runtime import give_back_freed_memory
from ..base import Base, dtype_of, has_bf16, load_base
from ..estimate import estimate
from ..token_budget import keep_within, room_mb
from .streaming import load_streamed
from .weight_files import NotInSafetensors


def load_to_fit(
    settings: AdapterSpec,
    outline: Base,
    device: torch.device,
    vram_mb: int | None = None,
    ram_mb: int | None = None,
    longest: int | None = None,
) -> Base:
    """Load the base for a job that has this share of a card, and this much RAM, where those are limited.

    `longest` is the length of its longest example, if that is known.
    """
    on_card = device.type == "cuda"
    room = room_mb(device, vram_mb if on_card else ram_mb)
    if settings.streams:
        refuse_quantized(settings, outline, "offload")
    elif (
        settings.offload == "none"
        or _is_quantized(settings, outline)
        or _fits(
            settings.model_copy(update={"max_length": longest or settings.max_length}), outline, device, room
        )
    ):
        return load_base(settings, device)
    keep_within(vram_mb, device)
    if not on_card:
        give_back_freed_memory()
    try:
        base = load_streamed(settings, outline, device, ram_mb)
    except NotInSafetensors as reason:
        if settings.streams:
            raise
        print(f"The base may not fit, and is loaded whole all the same. {reason}", flush=True)
        return load_base(settings, device)
    base.room_mb = room
    # On the CPU, to keep a weight is to keep it in RAM.
    base.keeps_weights = on_card or settings.offload != "disk"
    return base


def refuse_quantized(settings: AdapterSpec, outline: Base, setting: str) -> None:
    if _is_quantized(settings, outline):
        raise TrainingError(
            f"adapter.{setting}: {settings.base_model} was saved quantized, so it can't be streamed or "
            f"sharded. Remove {setting}, or use a version of the model in bf16."
        )


def _is_quantized(settings: AdapterSpec, outline: Base) -> bool:
    return settings.quantize != "none" or bool(getattr(outline.model.config, "quantization_config", None))


def _fits(settings: AdapterSpec, outline: Base, device: torch.device, room: float) -> bool:
    weights_mb: float = outline.model.num_parameters() * dtype_of(settings.precision, device).itemsize / MIB
    # Streaming small weights would gain little, so those are not worth the seconds of an estimate.
    if weights_mb < room / 3 or weights_mb + RUNTIME_MB[device.type] > room:
        return weights_mb < room / 3
    # On a card, a batch that doesn't fit goes through in parts.
    least = settings.model_copy(update={"batch_size": 1}) if device.type == "cuda" else settings
    try:
        answer = estimate(Question.about(least, device.type, has_bf16(device)), also_recomputed=False)
    except Exception:  # A model that can't be traced may still train.
        return True
    return weights_mb + answer.adapter_mb + answer.activations_mb + RUNTIME_MB[device.type] <= room
