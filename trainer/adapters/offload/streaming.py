"""Loads a base whose large weights are streamed."""

import psutil
import torch

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB, show_size

from ...store.budget import HEADROOM_MB, ram_budget_mb
from ..base import Base, dtype_of, ready_base
from . import layout
from .stored import Stored, load_stored, on_device, replace_tensors
from .streamed import Streamed
from .tiers import Tiers, Weight
from .window import Window


def load_streamed(settings: AdapterSpec, outline: Base, device: torch.device, ram_mb: int | None) -> Base:
    """Load a base with none of its large weights on the device yet. `ram_mb` is the job's RAM, if limited."""
    model, files = load_stored(settings, outline, dtype_of(settings.precision, device))
    large: dict[torch.Tensor, Weight] = {
        one: Weight(name, one) for one, name in layout.streamable(model).items() if isinstance(one, Stored)
    }
    tables, memory = layout.looked_up(model), read_memory()
    fetched = [weight for one, weight in large.items() if one not in tables]
    tier_mb = 0
    if device.type == "cuda" and settings.offload != "disk":
        # RAM that nobody reserved is other jobs' too.
        tier_mb = (
            min(ram_mb - 3 * HEADROOM_MB, ram_budget_mb(memory, 0.9))
            if ram_mb
            else ram_budget_mb(memory, 0.5)
        )
    # Files that can't all stay cached would only push the job's other pages out.
    room_mb = min(
        ram_mb or memory.total_mb or 0, memory.total_mb or 0, psutil.virtual_memory().available // MIB
    )
    stays_cached = sum(file.size for file in files) < (room_mb - HEADROOM_MB) * MIB
    tiers = Tiers(files, max(0, tier_mb) * MIB, device.type == "cuda", stays_cached)
    window = Window(
        fetched, tiers, device, layout.least_window_bytes(model), layout.largest_block_bytes(model)
    )
    replace_tensors(
        model, lambda old: Streamed(large[old], window) if old in large else on_device(old, device)
    )
    base = ready_base(settings, model, outline.tokenizer)
    where = "the model's files"
    if tier_mb > 0:
        fits = tier_mb * MIB >= window.total_bytes
        where = "RAM" if fits else f"{show_size(tier_mb)} of RAM, and then from {where}"
    elif settings.offload == "ram" and device.type == "cuda":
        where += ", as this job has no RAM to spare for it"
    base.window, base.layout = window, f"What of the base doesn't fit is streamed from {where}."
    return base
