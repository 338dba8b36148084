"""Noise for LoRA's dropout that depends on a row's seed alone, and not on the pass that the row is in.

Each token reads a window of one fixed random sequence, at a place drawn from its row's seed. So a whole
pass's masks are one look-up, and a shared, recomputed or resumed pass has the same masks on any device.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from .base import Base

_PLACES = 2**18
_LEVELS = 2**15


class Dropout:
    def __init__(self, base: Base) -> None:
        self._device = base.device
        self._widths = [layer.inputs for layer in base.layers]
        self._places = torch.empty(0)

    @staticmethod
    def threshold(share: float) -> int:
        """Return the level below which that share of the noise lies."""
        return min(round(share * _LEVELS), _LEVELS - 1)

    def draw(self, seeds: Sequence[int], length: int) -> None:
        """Choose the windows for rows of this length, given their seeds."""
        places = [np.random.default_rng(seed % 2**64).integers(_PLACES, size=length) for seed in seeds]
        self._places = torch.tensor(np.concatenate(places), device=self._device)

    def noise(self, position: int, tokens: int, kept: Tensor | None) -> Tensor:
        """Return a row of noise for each token that a layer gets: the `kept` ones, or else the batch's."""
        places = self._places if kept is None else self._places[kept]
        if len(places) != tokens:  # A routed expert gets tokens of its own choice.
            places = places[torch.arange(tokens, device=self._device) % len(places)]
        return self._windows[position][places]

    @cached_property
    def _windows(self) -> list[Tensor]:
        """Return each layer's windows. At any one place, no two layers' windows overlap."""
        starts = [0, *accumulate(self._widths)]
        drawn = np.random.default_rng(0).integers(_LEVELS, size=_PLACES + starts[-1], dtype=np.int16)
        noise = torch.tensor(drawn, device=self._device)
        return [noise[at:].unfold(0, width, 1) for at, width in zip(starts, self._widths, strict=False)]
