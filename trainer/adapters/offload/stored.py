"""Builds a model whose weights stay in their files.

transformers renames a file's tensors as it loads them, and joins some, such as the experts of a layer. So it
is given tensors that only note what is done to them. Each weight then knows the pieces that it is made of.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.units import MIB

from ..architectures import check_weights_match
from ..base import Base, reading
from .weight_files import WeightFile, open_files

CHUNK_BYTES = 8 * MIB
_aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Piece:
    """A view of a file, and the corner of the weight at which it lies."""

    file: WeightFile
    source: Tensor
    corner: tuple[int, ...]

    def within(self, weight: Tensor) -> Tensor:
        return weight[tuple(slice(at, at + n) for at, n in zip(self.corner, self.source.shape, strict=True))]

    def chunks(self) -> Iterator["Piece"]:
        """Cut it into pieces of a few MiB, none of which has parts of two experts."""
        source, axis = self.source, 0
        if source.ndim == 3 and len(source) > 1:
            for expert in range(len(source)):
                yield from self._part(0, expert, 1).chunks()
        elif source.nbytes <= CHUNK_BYTES:
            yield self
        else:
            axis = max(range(source.ndim), key=lambda one: source.stride(one) * (source.shape[one] > 1))
            rows = max(1, CHUNK_BYTES * source.shape[axis] // source.nbytes)
            yield from (self._part(axis, at, rows) for at in range(0, source.shape[axis], rows))

    def _part(self, axis: int, start: int, most: int) -> "Piece":
        source = self.source.narrow(axis, start, min(most, self.source.shape[axis] - start))
        return Piece(self.file, source, _moved(self.corner, axis, start))


class Stored(Tensor):
    """A tensor that is still in its files. An operation that can't be noted reads it."""

    pieces: list[Piece]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["Stored"], pieces: Sequence[Piece], dtype: torch.dtype) -> "Stored":
        ends = [map(sum, zip(one.corner, one.source.shape, strict=True)) for one in pieces]
        made: Stored = Tensor._make_wrapper_subclass(
            cls, list(map(max, zip(*ends, strict=True))), dtype=dtype
        )
        made.pieces = list(pieces)
        return made

    @classmethod
    def whole(cls, file: WeightFile, source: Tensor, dtype: torch.dtype | None = None) -> "Stored":
        return cls([Piece(file, source, (0,) * source.ndim)], dtype or source.dtype)

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        weight = torch.empty(self.shape, dtype=self.dtype, device=device)
        for chunk in (chunk for piece in self.pieces for chunk in piece.chunks()):
            chunk.within(weight).copy_(chunk.source)
            chunk.file.give_back(chunk.source, from_cache_too=False)
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs, operation = args[0], kwargs or {}, func.overloadpacket
        if operation in (_aten.alias, _aten.detach, _aten.clone, _aten._to_copy):
            return cls(first.pieces, kwargs.get("dtype") or first.dtype)
        if operation is _aten.transpose:
            return cls([_transposed(one, *args[1:]) for one in first.pieces], first.dtype)
        if operation in (_aten.cat, _aten.stack) and all(isinstance(one, cls) for one in first):
            return cls(_joined(first, args[1] if args[1:] else 0, operation is _aten.stack), first[0].dtype)
        if func.is_view and len(first.pieces) == 1 and first.pieces[0].source.is_contiguous():
            [piece] = first.pieces
            views = func(piece.source, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls.whole(piece.file, view, first.dtype), views)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def _moved(corner: tuple[int, ...], axis: int, by: int) -> tuple[int, ...]:
    return tuple(at + by * (number == axis) for number, at in enumerate(corner))


def _transposed(piece: Piece, one: int, other: int) -> Piece:
    corner = list(piece.corner)
    corner[one], corner[other] = corner[other], corner[one]
    return Piece(piece.file, piece.source.transpose(one, other), tuple(corner))


def _joined(tensors: Sequence[Stored], axis: int, on_a_new_axis: bool) -> list[Piece]:
    axis %= tensors[0].ndim + on_a_new_axis
    starts = accumulate((1 if on_a_new_axis else one.shape[axis] for one in tensors), initial=0)
    joined = []
    for tensor, start in zip(tensors, starts, strict=False):
        for piece in tensor.pieces:
            if on_a_new_axis:
                corner = (*piece.corner[:axis], 0, *piece.corner[axis:])
                piece = Piece(piece.file, piece.source.unsqueeze(axis), corner)
            joined.append(replace(piece, corner=_moved(piece.corner, axis, start)))
    return joined


def load_stored(settings: AdapterSpec, outline: Base, dtype: torch.dtype) -> tuple[Any, list[WeightFile]]:
    """Return the model with `Stored` weights, and their files."""
    with reading(settings) as options:
        files = open_files(settings.base_model, options)
        tensors = {name: Stored.whole(file, one) for file in files for name, one in file.tensors().items()}
        model, report = type(outline.model).from_pretrained(
            None,
            config=outline.model.config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    check_weights_match(settings.base_model, model, report)
    model.generation_config = outline.model.generation_config
    return model, files


def replace_tensors(module: torch.nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Put `make(tensor)` in place of each weight and buffer, keeping tied weights tied."""
    made: dict[Tensor, Tensor] = {}
    for owner in module.modules():
        for name, old in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            if old not in made:
                new = make(old)
                is_new_weight = isinstance(old, torch.nn.Parameter) and new is not old
                made[old] = torch.nn.Parameter(new, False) if is_new_weight else new
            setattr(owner, name, made[old])


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    if isinstance(tensor, Stored):
        return tensor.read(device)
    return tensor if tensor.device == device else tensor.detach().to(device)
