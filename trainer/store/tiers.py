"""The places that keep samples: VRAM, RAM and local disk.

A tier fills once and evicts nothing. Each epoch reads every sample once in a new order, so no sample is
hotter than another, and an eviction could only throw away a hit that was still to come.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from gpufleet.hostmemory import Memory, read_memory
from gpufleet.units import MIB

from .budget import may_pin
from .records import Record

SLAB_BYTES = 64 * MIB
# What Python spends on keeping one record: its dictionary entry, a tuple and the head's object.
ENTRY_BYTES = 256

Allocate = Callable[[int], Tensor | None]


class Tier(Protocol):
    def __contains__(self, index: int) -> bool: ...

    def get(self, index: int) -> Record: ...

    def put(self, index: int, record: Record) -> bool:
        """Store the record, or return False if there is no room."""


class MemoryTier:
    """Stores records end to end in slabs, which are allocated one at a time as they fill."""

    def __init__(self, budget_bytes: int, allocate: Allocate) -> None:
        self._room = budget_bytes
        self._allocate = allocate
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used = 0
        self._entries: dict[int, tuple[bytes, Tensor, int, int]] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def get(self, index: int) -> Record:
        head, slab, start, end = self._entries[index]
        return Record(head, slab[start:end])

    def put(self, index: int, record: Record) -> bool:
        cost, size = record.nbytes + ENTRY_BYTES, len(record.body)
        if cost > self._room or (self._used + size > len(self._slab) and not self._grow(size, cost)):
            return False
        start, self._used = self._used, self._used + size
        self._slab[start : self._used].copy_(record.body)
        self._entries[index] = (record.head, self._slab, start, self._used)
        self._room -= cost
        return True

    def discard(self, index: int) -> None:
        """Forget a record. A slab's memory is freed once all its records are discarded."""
        self._entries.pop(index, None)

    def _grow(self, size: int, cost: int) -> bool:
        room = self._room - (len(self._slab) - self._used)
        if cost > room:
            return False
        slab = self._allocate(max(size, min(SLAB_BYTES, room)))
        if slab is None:
            self._room = 0
            return False
        self._slab, self._used, self._room = slab, 0, room
        return True


def in_ram(pin: bool, probe: Callable[[], Memory] = read_memory) -> Allocate:
    """Return an allocator of RAM, which page-locks a slab only if that leaves the reserve free."""

    def allocate(size: int) -> Tensor:
        pinned = pin and may_pin(probe(), size / MIB)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    return allocate


def in_vram(device: torch.device) -> Allocate:
    def allocate(size: int) -> Tensor | None:
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            return None

    return allocate


class DiskTier:
    """Stores records in an unnamed file, which is gone with the process however that ends."""

    def __init__(self, budget_bytes: int, folder: Path) -> None:
        self._budget = budget_bytes
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._size = 0
        self._entries: dict[int, tuple[int, int, int]] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def get(self, index: int) -> Record:
        start, head_bytes, body_bytes = self._entries[index]
        head, body = bytearray(head_bytes), torch.empty(body_bytes, dtype=torch.uint8, device="cpu")
        os.preadv(self._file.fileno(), [head, body.numpy().data], start)
        return Record(bytes(head), body)

    def put(self, index: int, record: Record) -> bool:
        if self._size + record.nbytes > self._budget:
            return False
        try:
            written = os.pwritev(self._file.fileno(), [record.head, record.body.numpy().data], self._size)
        except OSError:
            written = 0
        if written < record.nbytes:
            # The disk is full, which a cache can live with.
            self._budget = self._size
            return False
        self._entries[index] = (self._size, len(record.head), len(record.body))
        self._size += written
        return True

    def close(self) -> None:
        self._file.close()
