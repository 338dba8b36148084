"""Loads a rank's shard of a base, through torch's FSDP2."""

import hashlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.units import MIB, show_size

from ...errors import TrainingError
from ...runtime import give_back_freed_memory
from ..base import Base, dtype_of, has_bf16, ready_base
from ..token_budget import keep_within, room_mb
from . import layout
from .choosing import refuse_quantized
from .ranks import Ranks
from .stored import load_stored, on_device, replace_tensors
from .weight_files import WeightFile


def load_sharded(settings: AdapterSpec, outline: Base, ranks: Ranks, limit_mb: int | None) -> Base:
    """Load the base on every rank at once. `limit_mb` is a rank's share of its device, if any."""
    refuse_quantized(settings, outline, "shard")
    device = ranks.device
    room = room_mb(device, limit_mb, ranks.on_this_node)
    keep_within(limit_mb, device)
    if device.type == "cpu":
        give_back_freed_memory()
    precision = settings.precision
    if precision == "auto":
        precision = "bf16" if ranks.least(has_bf16(device)) else "fp32"
    model, files = load_stored(settings, outline, dtype_of(precision, device))
    digest = _digest(files)
    if ranks.least(digest) != -ranks.least(-digest):
        raise TrainingError(
            f"adapter.base_model: the nodes have different weights under the name {settings.base_model}. "
            "Copy one version to all of them, or name a commit in adapter.revision."
        )
    model.requires_grad_(False)
    total_bytes, mesh = model.get_memory_footprint(), init_device_mesh(device.type, (ranks.count,))
    # One block at a time, so that no rank ever holds the whole base.
    for unit in (*layout.units(model), model):
        replace_tensors(unit, partial(on_device, device=device))
        # The head is called again after the forward pass, so the root stays gathered until the pass ends.
        fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not model)
    room = ranks.least(room)
    base = ready_base(settings, model, outline.tokenizer)
    model.get_input_embeddings().register_forward_hook(_go_back_this_far)
    model.reshard()
    held_bytes = sum(weights.to_local().nbytes for weights in model.parameters())
    base.ranks, base.room_mb = ranks.count, room
    base.layout = (
        f"The base is sharded over {ranks.count} ranks. Each holds {show_size(held_bytes / MIB)} of its "
        f"{show_size(total_bytes / MIB)} ({held_bytes / total_bytes:.0%})."
    )
    return base


def _digest(files: list[WeightFile]) -> int:
    """Hash the name and the middle KiB of every tensor, into a number that a float holds exactly."""
    samples = {}
    for file in files:
        for name, tensor in file.tensors().items():
            raw = tensor.flatten().view(torch.uint8)
            middle = raw[len(raw) // 2 :][:1024]
            samples[name] = middle.numpy().tobytes()
            file.give_back(middle, from_cache_too=False)
    return int(hashlib.sha256(repr(sorted(samples.items())).encode()).hexdigest()[:12], 16)


def _go_back_this_far(_: Any, __: Any, embedded: Tensor) -> Tensor:
    """Take every backward pass through all blocks. Ranks gather them together, whatever their adapters."""
    if not torch.is_grad_enabled():
        return embedded
    return embedded + embedded.new_zeros((), requires_grad=True)
