"""An adapter's weights: two flat tensors, so that an optimizer step is a few kernels for any model."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from gpufleet.adapter_spec import AdapterSpec

from .base import Base
from .loss_scale import LossScale
from .targets import Layer, Targets
from .whole import WholeModules


class Lora(torch.nn.Module):
    def __init__(self, base: Base, settings: AdapterSpec, targets: Targets | None = None) -> None:
        """Initialise the weights. With empty `targets` the adapter changes nothing, and equals the base."""
        super().__init__()
        self.settings = settings
        self.targets = targets or base.targets(settings)
        self.layers = self.targets.layers
        self.rank, self.scale, self.dropout = settings.rank, settings.scale, settings.dropout
        self.a_sizes = [self.rank * layer.inputs for layer in self.layers]
        self.b_sizes = [self.rank * layer.outputs for layer in self.layers]
        self.a = torch.nn.Parameter(self._first_a(settings.seed).to(base.device))
        self.b = torch.nn.Parameter(torch.zeros(sum(self.b_sizes), device=base.device))
        self.whole = WholeModules(self.targets.whole)
        self.loss_scale = LossScale.for_dtype(base.dtype)
        self._padding: tuple[Any, ...] = (None,)

    @property
    def can_fuse(self) -> bool:
        """Tell whether the adapter can share a pass. Modules trained whole replace the base's, so can't."""
        return not self.targets.whole

    def _first_a(self, seed: int) -> torch.Tensor:
        """Return the initial A matrices, equal to PEFT's (its third draw) after `torch.manual_seed(seed)`."""
        generator = torch.Generator().manual_seed(seed)
        flat = torch.empty(sum(self.a_sizes))
        for layer, a in zip(self.layers, flat.split(self.a_sizes), strict=True):
            torch.empty(self.rank * (layer.inputs + layer.outputs)).uniform_(generator=generator)
            a.uniform_(-1 / math.sqrt(layer.inputs), 1 / math.sqrt(layer.inputs), generator=generator)
        return flat

    def matrices(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield views of the weights, under the names that PEFT gives them."""
        parts = zip(
            self.layers, self.a.detach().split(self.a_sizes), self.b.detach().split(self.b_sizes), strict=True
        )
        for layer, a, b in parts:
            yield f"base_model.model.{layer.name}.lora_A.weight", a.view(self.rank, layer.inputs)
            yield f"base_model.model.{layer.name}.lora_B.weight", b.view(layer.outputs, self.rank)
        yield from self.whole.by_peft_name()

    def padded(self, layers: Sequence[Layer], rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return A and B as an adapter of a higher rank, or on more layers, has them, with zeros added."""
        if rank == self.rank and len(layers) == len(self.layers):
            return self.a, self.b
        # Cut into rows of this width, A moves by whole rows.
        width = math.gcd(*(layer.inputs for layer in layers)) or 1
        key = (rank, *(layer.name for layer in layers))
        if self._padding[0] != key:
            self._padding = (key, *self._rows_within(layers, rank, width))
        _, of_a, of_b = self._padding
        a = self.a.new_zeros(rank * sum(layer.inputs for layer in layers) // width, width)
        b = self.b.new_zeros(sum(layer.outputs for layer in layers), rank)
        return (
            a.index_copy_(0, of_a, self.a.view(-1, width)).flatten(),
            b.index_copy_(0, of_b, pad(self.b.view(-1, self.rank), (0, rank - self.rank))).flatten(),
        )

    def _rows_within(
        self, layers: Sequence[Layer], rank: int, width: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return where the rows of A, cut to this width, and those of B lie in such a larger adapter."""
        own, none = {layer.name for layer in self.layers}, np.arange(0)
        of_a, of_b, a_at, b_at = [none], [none], 0, 0
        for layer in layers:
            if layer.name in own:
                of_a.append(a_at + np.arange(self.rank * layer.inputs // width))
                of_b.append(b_at + np.arange(layer.outputs))
            a_at, b_at = a_at + rank * layer.inputs // width, b_at + layer.outputs
        on_device = partial(torch.tensor, device=self.a.device)
        return on_device(np.concatenate(of_a)), on_device(np.concatenate(of_b))
