"""The modules that an adapter trains whole (`modules_to_save`), as fp32 copies of the base's weights."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class _Place:
    """Where the base has a parameter that copy number `index` stands in for."""

    name: str
    owner: torch.nn.Module
    attribute: str
    original: torch.nn.Parameter
    index: int


class WholeModules(torch.nn.Module):
    """Copies each module by itself as PEFT does, so a head that was tied to the embeddings comes untied."""

    def __init__(self, modules: Sequence[tuple[str, torch.nn.Module]]) -> None:
        super().__init__()
        self.copies = torch.nn.ParameterList()
        self._places: list[_Place] = []
        self._constants: dict[str, torch.Tensor] = {}
        for prefix, module in modules:
            indices: dict[torch.Tensor, int] = {}
            for name, original in module.named_parameters(remove_duplicate=False):
                if original not in indices:
                    indices[original] = len(self.copies)
                    self.copies.append(torch.nn.Parameter(original.detach().to(torch.float32, copy=True)))
                path, _, attribute = name.rpartition(".")
                owner = module.get_submodule(path)
                self._places.append(_Place(f"{prefix}.{name}", owner, attribute, original, indices[original]))
            stored = module.state_dict()
            self._constants |= {
                f"{prefix}.{name}": one for name, one in module.named_buffers() if name in stored
            }

    def has(self, module: torch.nn.Module) -> bool:
        """Tell whether any of this module of the base is trained."""
        return any(place.owner is part for part in module.modules() for place in self._places)

    def by_peft_name(self) -> Iterator[tuple[str, torch.Tensor]]:
        for place in self._places:
            yield f"base_model.model.{place.name}", self.copies[place.index].detach()

    def buffers_by_peft_name(self) -> dict[str, torch.Tensor]:
        """Return the modules' buffers, which are never trained, but which PEFT expects in the file."""
        return {f"base_model.model.{name}": buffer for name, buffer in self._constants.items()}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Make the base compute with these weights inside the block, cast to its own precision.

        `torch.func.functional_call` would put the base's back before gradient checkpointing recomputes.
        """
        cast = [
            self.copies[place.index].to(place.original.dtype).view_as(place.original)
            for place in self._places
        ]
        try:
            for place, weights in zip(self._places, cast, strict=True):
                delattr(place.owner, place.attribute)
                setattr(place.owner, place.attribute, weights)
            yield
        finally:
            for place in self._places:
                setattr(place.owner, place.attribute, place.original)
