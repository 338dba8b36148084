"""How a model's weights divide: into those that can be streamed, and into blocks that are sharded."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D


def streamable(model: Any) -> dict[Tensor, str]:
    """Return the large weights with their names, in about their order of use."""
    found: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear | Conv1D | torch.nn.Embedding)
        for name, weight in module.named_parameters(prefix, recurse=False):
            if (is_layer and weight.ndim == 2) or (weight.ndim == 3 and "expert" in name):
                found.pop(weight, None)
                found[weight] = name
    return found


def looked_up(model: Any) -> set[Tensor]:
    """Return the embedding tables of which only rows are needed: those that are not also the head."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    return {table for table in tables if table is not model.get_output_embeddings().weight}


def blocks(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def largest_block_bytes(model: Any) -> int:
    return max((sum(one.nbytes for one in block.parameters()) for block in blocks(model)), default=0)


def least_window_bytes(model: Any) -> int:
    """Return the room for the largest weight in use, and the next largest on its way."""
    return sum(sorted(one.nbytes for one in streamable(model).keys() - looked_up(model))[-2:])


def units(model: Any) -> list[torch.nn.Module]:
    """List the modules that are sharded by themselves. The rest are gathered for a whole pass."""
    embeddings = model.get_input_embeddings()
    return [embeddings] * (embeddings.weight in looked_up(model)) + blocks(model)
