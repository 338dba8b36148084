"""LoRA layers that give each row of a batch its own adapter.

PEFT refuses such batches in training. Here an adapter is two flat tensors, so that its optimizer step is
a few kernels however deep the model is, and adapters of one shape share one batched product in a layer.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gpufleet.adapter_spec import AdapterSpec

from .base import Base
from .targets import Layer, Targets
from .whole import WholeModules


class CantFuse(Exception):
    """These adapters can't share a pass, as when a routed expert sees the batch in an order of its own."""


class Lora(torch.nn.Module):
    def __init__(self, base: Base, settings: AdapterSpec, targets: Targets | None = None) -> None:
        """Initialise the weights. With empty `targets` the adapter changes nothing, and equals the base."""
        super().__init__()
        self.targets = targets or base.targets(settings)
        self.layers = self.targets.layers
        self.rank, self.scale, self.dropout = settings.rank, settings.scale, settings.dropout
        self.a_sizes = [self.rank * layer.inputs for layer in self.layers]
        self.b_sizes = [self.rank * layer.outputs for layer in self.layers]
        self.a = torch.nn.Parameter(self._first_a(settings.seed).to(base.device))
        self.b = torch.nn.Parameter(torch.zeros(sum(self.b_sizes), device=base.device))
        self.whole = WholeModules(self.targets.whole)
        self.shape = hash((self.rank, *(layer.name for layer in self.layers)))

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


@dataclass(frozen=True)
class Block:
    """Adapters of one shape that have `rows_each` rows each, one after the other."""

    loras: Sequence[Lora]
    rows_each: int
    dropout_seeds: Sequence[int] | None
    """None for evaluation."""

    @property
    def drops(self) -> bool:
        return self.dropout_seeds is not None and any(lora.dropout for lora in self.loras)


class _Stacked:
    """A block's weights, side by side."""

    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        self.block, self.count, first = block, len(block.loras), block.loras[0]
        a = torch.stack([lora.a.to(dtype) for lora in block.loras]).split(first.a_sizes, dim=1)
        b = torch.stack([(lora.b * lora.scale).to(dtype) for lora in block.loras]).split(first.b_sizes, dim=1)
        self.weights = {layer.name: pair for layer, *pair in zip(first.layers, a, b, strict=True)}
        self.rank = first.rank

    def add_to(self, layer: Layer, position: int, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if layer.name not in self.weights:
            return y
        a, b = self.weights[layer.name]
        x = x.reshape(self.count, -1, layer.inputs).to(a.dtype)
        if self.block.drops:
            x = x * self._mask(x, position)
        low = torch.bmm(x, a.view(self.count, self.rank, -1).mT)
        total = torch.baddbmm(
            y.reshape(self.count, -1, layer.outputs), low, b.view(self.count, -1, self.rank).mT
        )
        return total.view(y.shape)

    def _mask(self, x: torch.Tensor, position: int) -> torch.Tensor:
        """Draw a dropout mask from each adapter's seed, so that a recomputed or resumed pass repeats it."""
        mask = torch.empty_like(x)
        for lora, seed, own in zip(self.block.loras, self.block.dropout_seeds or (), mask, strict=True):
            generator = torch.Generator(x.device).manual_seed(hash((seed, position)) % 2**32)
            own.bernoulli_(1 - lora.dropout, generator=generator).div_(1 - lora.dropout)
        return mask


class Router:
    """Hooks into a base's linear layers, and adds to each row what its own adapter gives."""

    def __init__(self, base: Base) -> None:
        self._dtype = base.dtype
        self._stacks: list[_Stacked] = []
        self._rows: list[int] = []
        self._length = 0
        self._replaced = contextlib.ExitStack()
        self.compacted: list[int] | None = None
        """While a layer gets one row of chosen tokens: how many are each block's."""
        for position, layer in enumerate(base.layers):
            layer.module.register_forward_hook(partial(self._add, layer, position))

    def route(self, blocks: Sequence[Block] = (), length: int = 0) -> None:
        """Assign the rows of later batches, each of this length, to these blocks until the next call."""
        self._replaced.close()
        loras = [lora for block in blocks for lora in block.loras]
        if not all(lora.can_fuse for lora in loras):
            if len(loras) > 1:
                raise CantFuse
            self._replaced.enter_context(loras[0].whole.in_place())
        self._stacks = [_Stacked(block, self._dtype) for block in blocks]
        self._rows = [len(block.loras) * block.rows_each for block in blocks]
        self._length, self.compacted = length, None

    def _add(self, layer: Layer, position: int, _: Any, inputs: Any, y: torch.Tensor) -> torch.Tensor:
        x, stacks = inputs[0], self._stacks
        if not any(layer.name in stack.weights for stack in stacks):
            return y
        if not self.compacted and (len(stacks) > 1 or stacks[0].count > 1):
            rows = sum(self._rows)
            in_order = x.shape[:-1] in ((rows, self._length), (rows * self._length,))
            if not in_order or ".experts." in layer.name:
                raise CantFuse
        if len(stacks) == 1:
            return stacks[0].add_to(layer, position, x, y)
        sizes = self.compacted or [rows * self._length for rows in self._rows]
        parts = zip(stacks, x.flatten(0, -2).split(sizes), y.flatten(0, -2).split(sizes), strict=True)
        return torch.cat([stack.add_to(layer, position, *part) for stack, *part in parts]).view(y.shape)
