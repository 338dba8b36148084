"""Splits a batch's key-value cache into rows and joins rows again, so that a batch can change its members."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

RowCache = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, shaped (heads, tokens, size)."""


def can_split(cache: Any) -> bool:
    """Tell whether a cache holds only keys and values. A recurrent layer's state, for one, is neither."""
    return type(cache) is DynamicCache and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and getattr(layer, "is_initialized", False)
        for layer in cache.layers
    )


def row_of(cache: Any, row: int, length: int) -> RowCache:
    """Return one row's last `length` tokens, which leaves out its padding."""
    return [(layer.keys[row, :, -length:], layer.values[row, :, -length:]) for layer in cache.layers]


def joined(rows: Sequence[RowCache], width: int, config: Any) -> DynamicCache:
    """Pad rows on the left into one cache. The rows are emptied, so that the old cache is freed meanwhile."""

    def stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([torch.nn.functional.pad(one, (0, 0, width - one.shape[1], 0)) for one in tensors])

    cache = DynamicCache(config=config)
    for layer in range(len(rows[0])):
        keys, values = zip(*(row.pop(0) for row in rows), strict=True)
        cache.update(stacked(keys), stacked(values), layer)
    return cache
