"""Skips padding and repeated prefixes in the feed-forward blocks, which are most of the work.

These blocks treat each token alone. So padding can be left out, and a prefix that an adapter's rows share,
such as a system prompt, is computed once. Loss and gradients are the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .base import Base
from .routing import Block, Compacted, Router, Tiles

# Smaller tiles would spend more on looking up their weights than on their tokens.
_LEAST_TILE = 32


@dataclass(frozen=True)
class _Indices:
    shape: tuple[int, int]
    compacted: Compacted
    spread: torch.Tensor


class Compactor:
    def __init__(self, base: Base, router: Router) -> None:
        self._base, self._router = base, router
        self._indices: _Indices | None = None
        for name, module in base.model.named_modules():
            # A mixture of experts returns its routing too.
            is_routed = hasattr(module, "experts") or hasattr(module, "router")
            if name.endswith(".mlp") and type(module).__name__.endswith("MLP") and not is_routed:
                module.register_forward_pre_hook(self._keep, with_kwargs=True)
                module.register_forward_hook(self._spread, always_call=True)

    def plan(
        self, blocks: Sequence[Block] = (), inputs: Sequence[NDArray[np.int32]] = (), train: bool = False
    ) -> None:
        """Choose the tokens to keep from these rows, given in the blocks' order, until the next call."""
        self._indices = None
        length = max(map(len, inputs), default=0)
        spread = np.zeros((len(inputs), length), np.int64)
        kept: list[NDArray[np.int64]] = []
        sizes, tilings, row = [], [], 0
        for block in blocks:
            found = []
            for lora, count in zip(block.loras, block.rows, strict=True):
                rows = slice(row, row := row + count)
                found.append((rows, *_distinct(inputs[rows], length, not (train and lora.dropout))))
            each, tiles = _in_tiles([len(places) for _, places, _ in found])
            for (rows, places, sources), count in zip(found, tiles, strict=True):
                spread[rows] = sources + sum(map(len, kept))
                kept.append(np.resize(places, each * count) + rows.start * length)
            sizes.append(each * sum(tiles))
            tilings.append(tiles)
        if spread.size - sum(sizes) > self._base.pass_cost / 4:
            on_device = partial(torch.tensor, device=self._base.device)
            compacted = Compacted(on_device(np.concatenate(kept)), sizes, tilings)
            self._indices = _Indices((len(inputs), length), compacted, on_device(spread.ravel()))

    def _keep(self, _: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Reduce a block's input to the kept tokens, unless it takes more arguments, such as a residual."""
        if not (
            self._indices and len(given) == 1 and not named and given[0].shape[:-1] == self._indices.shape
        ):
            return None
        self._router.compacted = self._indices.compacted
        return (given[0].flatten(0, 1).index_select(0, self._indices.compacted.kept)[None],), named

    def _spread(self, _: Any, __: Any, result: torch.Tensor | None) -> torch.Tensor | None:
        """Expand a block's output to the full batch. `result` is None if a recomputation stopped early."""
        was_compacted, self._router.compacted = self._router.compacted, None
        if not (self._indices and was_compacted) or result is None:
            return None
        return result[0].index_select(0, self._indices.spread).view(*self._indices.shape, -1)


def _in_tiles(counts: Sequence[int]) -> tuple[int, Tiles]:
    """Return the size and numbers of tiles that hold each adapter's tokens, given how many it has.

    One tile for each adapter is quickest, unless that takes a tenth more room than small tiles.
    """
    small = max(_LEAST_TILE, sum(counts) // (8 * len(counts)))
    tiles = tuple(math.ceil(count / small) for count in counts)
    is_even = max(counts) * len(counts) <= 1.1 * small * sum(tiles)
    return (max(counts), (1,) * len(counts)) if is_even else (small, tiles)


def _distinct(
    rows: Sequence[NDArray[np.int32]], length: int, share_openings: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the positions of one adapter's distinct tokens, and for each position its index among them."""
    sources, places, count = np.zeros((len(rows), length), np.int64), [], 0
    for number, row in enumerate(rows):
        # The two sides of a preference pair follow each other, and have their whole prompt in common.
        others = {0, number - 1} if number and share_openings else ()
        shared, other = max(((_common(row, rows[other]), other) for other in others), default=(0, 0))
        sources[number, :shared] = sources[other, :shared]
        sources[number, shared : len(row)] = np.arange(count, count := count + len(row) - shared)
        places.append(number * length + np.arange(shared, len(row)))
    return np.concatenate(places), sources


def _common(row: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    """Count the tokens that two rows open with alike."""
    both = min(len(row), len(other))
    return int(np.append(row[:both] == other[:both], False).argmin())
