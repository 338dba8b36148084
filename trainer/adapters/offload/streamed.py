"""A frozen weight that holds no memory, and is fetched when an operation needs it.

Autograd saves such a weight like any other, so the backward pass fetches it again, and no model needs hooks.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .tiers import Experts, Weight
from .weight_files import span
from .window import Window

_aten = torch.ops.aten


class Streamed(Tensor):
    weight: Weight
    window: Window
    geometry: Tensor
    """On the meta device: which view of the weight this is."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["Streamed"], weight: Weight, window: Window, geometry: Tensor | None = None
    ) -> "Streamed":
        view = torch.empty(weight.shape, dtype=weight.dtype, device="meta") if geometry is None else geometry
        made: Streamed = Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=window.device
        )
        made.weight, made.window, made.geometry = weight, window, view
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Streamed({self.weight.name}, {list(self.shape)})"

    def fetch(self, experts: Experts = None) -> Tensor:
        """Return the real view. Of a layer's experts, only those that are named need be right."""
        view, weight = self.geometry, self.weight
        if experts is None and weight.has_experts and view.numel() <= weight.shape[1:].numel():
            ends = view.storage_offset(), view.storage_offset() + span(view)
            first, last = (one // weight.shape[1:].numel() for one in ends)
            experts = frozenset(range(first, last + 1))
        return self.window.get(weight, experts).as_strided(view.shape, view.stride(), view.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view:
            views = func(first.geometry, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: cls(first.weight, first.window, view), views)
        if func is _aten.embedding.default and first.weight.pieces[0].source.shape == first.shape:
            return first.window.rows(first.weight, args[1])
        # The two ways in which transformers applies a layer's experts to the tokens routed to them.
        if "grouped_mm" in func.name() and _has_every_expert(args[1]):
            ends = args[2] if args[2:] else kwargs["offs"]
            routed = ends.diff(prepend=ends.new_zeros(1)).nonzero()
            args = (first, args[1].fetch(frozenset(routed.flatten().tolist())), *args[2:])
        elif func is _aten.index.Tensor and _has_every_expert(first) and args[1][0].dtype != torch.bool:
            args = (first.fetch(frozenset(args[1][0].unique().tolist())), *args[1:])
        args, kwargs = tree_map_only(cls, cls.fetch, (args, kwargs))
        return func(*args, **kwargs)


def _has_every_expert(tensor: Tensor) -> bool:
    """Tell whether this is a layer's experts, still with one for each index of the first axis."""
    if not (isinstance(tensor, Streamed) and tensor.weight.has_experts and tensor.ndim == 3):
        return False
    shape = tensor.weight.shape
    return (len(tensor), tensor.stride(0)) == (shape[0], shape[1:].numel())
