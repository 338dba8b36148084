"""Gives each row of a batch its own adapter, in a number of operations that doesn't grow with the adapters.

PEFT refuses such batches in training. Here the adapters of a pass are stacked, and each layer adds what they
give in two batched products.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .base import Base
from .dropout import Dropout
from .lora import Lora
from .targets import Layer

# A stack pads its adapters to its highest rank, so much lower ranks get a stack of their own.
RANK_SPREAD = 4

# A batched product cuts a block's tokens into tiles of one size. This counts the tiles of each adapter.
Tiles = tuple[int, ...]


class CantFuse(Exception):
    """These adapters can't share a pass, as when a routed expert sees the batch in an order of its own."""


@dataclass(frozen=True)
class Block:
    """Adapters that share a stack. Their rows follow each other, and `rows` counts those of each."""

    loras: Sequence[Lora]
    rows: Sequence[int]


def in_blocks(rows: dict[Lora, int]) -> list[Block]:
    """Group adapters, given with their numbers of rows, into as few blocks as their ranks allow."""
    groups: list[list[Lora]] = []
    for lora in sorted(rows, key=lambda one: -one.rank):
        if not groups or groups[-1][0].rank > RANK_SPREAD * lora.rank:
            groups.append([])
        groups[-1].append(lora)
    return [Block(group, [rows[lora] for lora in group]) for group in groups]


class _Stack:
    """A block's weights, side by side. An adapter has zeros for the layers and the ranks that it lacks."""

    def __init__(self, block: Block, base: Base, train: bool) -> None:
        loras, on_device = block.loras, partial(torch.tensor, device=base.device)
        names = {layer.name for lora in loras for layer in lora.layers}
        layers = [layer for layer in base.layers if layer.name in names]
        self.rank, size = max(lora.rank for lora in loras), gcd(*block.rows)
        self.tiles = tuple(count // size for count in block.rows)
        dropouts = [lora.dropout * train for lora in loras]
        scales = on_device([[lora.scale / (1 - share)] for lora, share in zip(loras, dropouts, strict=True)])
        padded = [lora.padded(layers, self.rank) for lora in loras]
        a = torch.stack([a.to(base.dtype) for a, _ in padded])
        b = torch.stack([(b * scale).to(base.dtype) for (_, b), scale in zip(padded, scales, strict=True)])
        parts = (
            a.split([self.rank * layer.inputs for layer in layers], dim=1),
            b.split([self.rank * layer.outputs for layer in layers], dim=1),
        )
        self.weights = {layer.name: pair for layer, *pair in zip(layers, *parts, strict=True)}
        self._device, self._tilings = base.device, dict[Tiles, tuple[Tensor | None, Tensor]]()
        self._levels = [Dropout.threshold(share) for share in dropouts]
        self.drops = any(dropouts)

    def add_to(self, layer: Layer, x: Tensor, y: Tensor, noise: Tensor | None, tiles: Tiles) -> Tensor:
        if layer.name not in self.weights:
            return y
        (a, b), (owners, thresholds) = self.weights[layer.name], self._by_tile(tiles)
        x = x.reshape(len(thresholds), -1, layer.inputs).to(a.dtype)
        if noise is not None:
            x = x * (noise.view(x.shape) >= thresholds)
        a, b = a.view(-1, self.rank, layer.inputs), b.view(-1, layer.outputs, self.rank)
        tiled = y.reshape(len(thresholds), -1, layer.outputs)
        if owners is None:
            return torch.baddbmm(tiled, torch.bmm(x, a.mT), b.mT).view(y.shape)
        total: Tensor = _ByOwner.apply(tiled, x, a, b, owners)  # type: ignore[no-untyped-call]
        return total.view(y.shape)

    def _by_tile(self, tiles: Tiles) -> tuple[Tensor | None, Tensor]:
        """Return each tile's adapter, or None if each adapter has one tile; and its threshold for dropout."""
        if tiles not in self._tilings:
            owners = [number for number, count in enumerate(tiles) for _ in range(count)]
            levels = [[[self._levels[one]]] for one in owners]
            self._tilings[tiles] = (
                torch.tensor(owners, device=self._device) if len(owners) > len(tiles) else None,
                torch.tensor(levels, dtype=torch.int16, device=self._device),
            )
        return self._tilings[tiles]


class _ByOwner(torch.autograd.Function):
    """LoRA with each tile's weights looked up by its owner. Autograd would keep a copy for every tile."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor, owners: Tensor) -> Tensor:
        low = torch.bmm(x, a[owners].mT)
        ctx.save_for_backward(x, low, a, b, owners)
        return torch.baddbmm(y, low, b[owners].mT)

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor, None]:
        x, low, a, b, owners = ctx.saved_tensors
        of_low = torch.bmm(of_y, b[owners])
        of_x = torch.bmm(of_low, a[owners]) if ctx.needs_input_grad[1] else None
        of_a = a.new_zeros(a.shape).index_add_(0, owners, torch.bmm(of_low.mT, x))
        of_b = b.new_zeros(b.shape).index_add_(0, owners, torch.bmm(of_y.mT, low))
        return of_y, of_x, of_a, of_b, None


@dataclass(frozen=True)
class Compacted:
    """The tokens that a layer gets, in one row, in place of the whole batch."""

    kept: Tensor
    sizes: list[int]
    """The number of kept tokens of each block."""
    tiles: list[Tiles]


class Router:
    """Hooks into a base's linear layers, and adds to each row what its own adapter gives."""

    def __init__(self, base: Base) -> None:
        self._base, self._dropout = base, Dropout(base)
        self._stacks: list[_Stack] = []
        self._rows: list[int] = []
        self._length = self._adapters = 0
        self._replaced = contextlib.ExitStack()
        self.compacted: Compacted | None = None
        for position, layer in enumerate(base.layers):
            layer.module.register_forward_hook(partial(self._add, layer, position))

    def route(self, blocks: Sequence[Block] = (), length: int = 0, seeds: Sequence[int] = ()) -> None:
        """Assign the rows of later batches, each of this length, to these blocks until the next call.

        In training, `seeds` has each row's seed for dropout.
        """
        self._replaced.close()
        loras = [lora for block in blocks for lora in block.loras]
        if not all(lora.can_fuse for lora in loras):
            if len(loras) > 1:
                raise CantFuse
            self._replaced.enter_context(loras[0].whole.in_place())
        self._stacks = [_Stack(block, self._base, train=bool(seeds)) for block in blocks]
        self._rows, self._adapters = [sum(block.rows) for block in blocks], len(loras)
        self._length, self.compacted = length, None
        if any(stack.drops for stack in self._stacks):
            self._dropout.draw(seeds, length)

    def _add(self, layer: Layer, position: int, _: Any, inputs: Any, y: Tensor) -> Tensor:
        x, stacks, compacted = inputs[0], self._stacks, self.compacted
        if not any(layer.name in stack.weights for stack in stacks):
            return y
        if not compacted and self._adapters > 1:
            rows = sum(self._rows)
            in_order = x.shape[:-1] in ((rows, self._length), (rows * self._length,))
            if not in_order or ".experts." in layer.name:
                raise CantFuse
        noise = None
        if any(stack.drops for stack in stacks):
            noise = self._dropout.noise(position, x.shape[:-1].numel(), compacted.kept if compacted else None)
        tiles = compacted.tiles if compacted else [stack.tiles for stack in stacks]
        if len(stacks) == 1:
            return stacks[0].add_to(layer, x, y, noise, tiles[0])
        sizes = compacted.sizes if compacted else [rows * self._length for rows in self._rows]
        noises = [None] * len(sizes) if noise is None else noise.split(sizes)
        xs, ys = (one.flatten(0, -2).split(sizes) for one in (x, y))
        parts = zip(stacks, xs, ys, noises, tiles, strict=True)
        return torch.cat([part[0].add_to(layer, *part[1:]) for part in parts]).view(y.shape)
