"""Where streamed weights wait: in page-locked RAM as far as that goes, and else in the model's own files."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...store.records import Record
from ...store.tiers import MemoryTier, in_ram
from .stored import Piece, Stored
from .weight_files import WeightFile

# Some of a layer's experts, or None for the whole of any weight.
Experts = frozenset[int] | None


class Weight:
    def __init__(self, name: str, stored: Stored) -> None:
        self.name, self.shape, self.dtype = name, stored.shape, stored.dtype
        self.nbytes = stored.numel() * stored.itemsize
        self.has_experts = stored.ndim == 3
        self.pieces = stored.pieces
        self.chunks = [chunk for piece in stored.pieces for chunk in piece.chunks()]

    def chunks_of(self, experts: Experts) -> list[Piece]:
        if experts is None or not self.has_experts:
            return self.chunks
        return [chunk for chunk in self.chunks if chunk.corner[0] in experts]


class Tiers:
    def __init__(self, files: list[WeightFile], ram_bytes: int, pin: bool, keeps_page_cache: bool) -> None:
        self._files, self._keeps_page_cache = files, keeps_page_cache
        self._ram = MemoryTier(ram_bytes, in_ram(pin))
        self._has_ram = ram_bytes > 0
        self._read_before: set[Piece] = set()
        self.bytes_from_files = self.bytes_from_ram = 0

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def fill(self, weight: Tensor, chunks: Iterable[Piece]) -> None:
        """Copy these chunks to their places in a weight. On a card, the copies may still be under way."""
        for chunk in chunks:
            place, key = chunk.within(weight), id(chunk)
            if key not in self._ram:
                self.bytes_from_files += chunk.source.nbytes
                # A chunk that is never asked for again stays on the card, and needs no place in RAM.
                is_kept = self._has_ram and chunk in self._read_before and self._keep(chunk, weight.dtype)
                self._read_before.add(chunk)
                if not is_kept:
                    place.copy_(chunk.source)
                chunk.file.give_back(chunk.source, is_kept or not self._keeps_page_cache)
            if key in self._ram:
                self.bytes_from_ram += place.nbytes
                place.copy_(self._ram.get(key).body.view(weight.dtype).view(place.shape), non_blocking=True)

    def rows(self, piece: Piece, numbers: Tensor) -> Tensor:
        """Read some rows of a matrix, and leave the rest in its file."""
        wanted, places = numbers.unique(return_inverse=True)
        parts = []
        for some in wanted.split(256):
            parts.append(piece.source[some])
            self.bytes_from_files += parts[-1].nbytes
            piece.file.give_back(piece.source[int(some[0]) : int(some[-1]) + 1], from_cache_too=False)
        return torch.cat(parts)[places]

    def _keep(self, chunk: Piece, dtype: torch.dtype) -> bool:
        body = chunk.source.to(dtype).flatten().view(torch.uint8)
        self._has_ram = self._ram.put(id(chunk), Record(b"", body))
        return self._has_ram
