"""Caches a data set's samples in tiers, and reads ahead in the order that training will ask for them."""

import random
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch

from gpufleet.units import MIB

from .records import Record, from_record, to_record
from .tiers import DiskTier, MemoryTier, Tier

READ_AHEAD_BYTES = 128 * MIB
_PROBES = 8


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_repeatable(dataset: Dataset) -> bool:
    """Tell whether a few samples can be stored, and come out the same twice, drawing no random number."""

    def generators() -> object:
        numpy_state: Any = np.random.get_state()
        torch_state = torch.get_rng_state().numpy().tobytes()
        return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch_state

    before = generators()
    for index in range(0, len(dataset), max(1, len(dataset) // _PROBES)):
        samples = dataset[index], dataset[index]
        try:
            first, second = map(to_record, samples)
        except Exception:
            # Pickling fails with whatever the sample's own classes raise.
            return False
        if first.head != second.head or not torch.equal(first.body, second.body):
            return False
    return generators() == before


class SampleCache:
    """Keeps each sample once, in the fastest tier that had room for it."""

    def __init__(self, dataset: Dataset, ram: MemoryTier | None, disk: DiskTier | None) -> None:
        self._dataset, self._ram, self._disk = dataset, ram, disk
        self._vram: MemoryTier | None = None
        # Also keeps the two threads from entering a data set that is not thread-safe together.
        self._loading = threading.Lock()
        self._changed = threading.Condition()
        self._upcoming: deque[int] = deque()
        self._staged: dict[int, Record] = {}
        self._staged_bytes = 0
        self._closed = False
        self._reader = threading.Thread(target=self._read_ahead, name="read-ahead", daemon=True)
        self._reader.start()

    def open_vram(self, tier: MemoryTier) -> None:
        """Add the VRAM tier. Spare memory is known only once training has allocated what it needs."""
        self._vram = tier

    def expect(self, indices: Iterable[int]) -> None:
        """Set the samples to read ahead, in order, replacing those set before."""
        with self._changed:
            self._upcoming = deque(indices)
            self._staged = {index: self._staged[index] for index in self._upcoming if index in self._staged}
            self._staged_bytes = sum(record.nbytes for record in self._staged.values())
            self._changed.notify()

    def get(self, index: int, device: torch.device) -> Any:
        record = self._unstage(index) or self._in_memory(index)
        if record is None:
            with self._loading:
                record = self._unstage(index) or self._load(index)
            self._skip_past(index)
        elif self._vram and self._ram and index in self._ram:
            with self._loading:
                if self._vram.put(index, record):
                    self._ram.discard(index)
        return from_record(record, device)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._reader.join()
        if self._disk:
            self._disk.close()

    def _in_memory(self, index: int) -> Record | None:
        return next((tier.get(index) for tier in (self._vram, self._ram) if tier and index in tier), None)

    def _load(self, index: int) -> Record:
        tiers: list[Tier] = [tier for tier in (self._vram, self._ram, self._disk) if tier]
        for tier in tiers:
            if index in tier:
                return tier.get(index)
        record = to_record(self._dataset[index])
        any(tier.put(index, record) for tier in tiers)
        return record

    def _unstage(self, index: int) -> Record | None:
        with self._changed:
            if record := self._staged.pop(index, None):
                self._staged_bytes -= record.nbytes
                self._changed.notify()
            return record

    def _skip_past(self, index: int) -> None:
        """Advance the reader past `index`, so that it stages nothing that training has already used."""
        with self._changed:
            if index in self._upcoming:
                while self._upcoming.popleft() != index:
                    pass

    def _read_ahead(self) -> None:
        while (index := self._next_upcoming()) is not None:
            with self._loading:
                if index in self._staged or self._in_memory(index):
                    continue
                try:
                    record = self._load(index)
                except Exception:
                    # Training reads the sample again itself, and the error is raised there.
                    continue
                if not self._in_memory(index):
                    with self._changed:
                        self._staged[index] = record
                        self._staged_bytes += record.nbytes

    def _next_upcoming(self) -> int | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or (self._upcoming and self._staged_bytes < READ_AHEAD_BYTES)
            )
            return None if self._closed else self._upcoming.popleft()
