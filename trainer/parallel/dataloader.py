"""Loads the samples at given positions of an epoch as a batch on the rank's device."""

import hashlib
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from gpufleet.ddp_spec import DdpSpec
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB

from ..store.budget import ram_budget_mb, vram_budget_bytes
from ..store.cache import SampleCache, is_repeatable
from ..store.packed import cache_folder
from ..store.tiers import DiskTier, MemoryTier, in_ram, in_vram
from .job import Job

_CPU = torch.device("cpu")
_BATCHES_BEFORE_VRAM = 20


def epoch_order(length: int, seed: int, epoch: int) -> torch.Tensor:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed + epoch), device="cpu")


def _seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def _seed_host(seed: int) -> None:
    # torch.manual_seed also visits every kind of accelerator, which costs more than a small sample does.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def moved(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(moved(item, device) for item in batch)
    return batch


class BatchLoader:
    """Loads batches, seeding the generators from the position in the data for each transform and batch.

    So the sample tracker is all the random state there is, and it holds on any rank and at any world size.
    """

    def __init__(self, job: Job, spec: DdpSpec, device: torch.device, per_node: int) -> None:
        self._job, self._spec, self._device = job, spec, device
        self._size = len(job.dataset)
        self.length = self._size * spec.augment
        self._order = (-1, torch.empty(0))
        self._batches = 0
        # A user's transform or collate may expect its samples on the CPU.
        plain = job.transform is None and job.collate is None
        self._uses_vram = device.type == "cuda" and (plain if spec.vram_pool is None else spec.vram_pool)
        repeatable = is_repeatable(job.dataset)
        self._cache = self._open_cache(repeatable, per_node)
        self._is_random = job.transform is not None or not (repeatable or self._cache)

    def _open_cache(self, repeatable: bool, per_node: int) -> SampleCache | None:
        spec, dataset = self._spec, self._job.dataset
        if not (repeatable or spec.sample_cache):
            return None
        in_memory = type(dataset) in (TensorDataset, list, tuple, torch.Tensor)
        ram = disk = None
        if not in_memory if spec.sample_cache is None else spec.sample_cache:
            budget_bytes = ram_budget_mb(read_memory(), spec.ram_max_usage) * MIB // per_node
            ram = MemoryTier(budget_bytes, in_ram(pin=self._uses_vram))
        if spec.disk_stage_gb:
            disk = DiskTier(int(spec.disk_stage_gb * 1024 * MIB) // per_node, cache_folder())
        return None if in_memory and not (ram or disk or self._uses_vram) else SampleCache(dataset, ram, disk)

    def expect(self, epoch: int, positions: Iterable[int]) -> None:
        if self._cache:
            self._cache.expect(draw % self._size for draw in self._draws(epoch, list(positions)))

    def batch(self, epoch: int, positions: Sequence[int]) -> Any:
        self._batches += 1
        if self._cache and self._uses_vram and self._batches == _BATCHES_BEFORE_VRAM:
            spare_bytes = vram_budget_bytes(*torch.cuda.mem_get_info(self._device), self._spec.vram_max_usage)
            self._cache.open_vram(MemoryTier(spare_bytes, in_vram(self._device)))
        samples = [self._sample(epoch, draw) for draw in self._draws(epoch, positions)]
        seed = _seed_of("batch", self._spec.seed, epoch, positions[0])
        _seed_host(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return self.collate(samples)

    def collate(self, samples: list[Any]) -> Any:
        batch = (self._job.collate or default_collate)(samples)
        return batch if self._device == _CPU else moved(batch, self._device)

    def close(self) -> None:
        if self._cache:
            self._cache.close()

    def _draws(self, epoch: int, positions: Sequence[int]) -> list[int]:
        if self._order[0] != epoch:
            self._order = (epoch, epoch_order(self.length, self._spec.seed, epoch))
        return self._order[1][torch.tensor(positions, dtype=torch.long, device="cpu")].tolist()

    def _sample(self, epoch: int, draw: int) -> Any:
        repeat, index = divmod(draw, self._size)
        if self._is_random:
            _seed_host(_seed_of(index, repeat, epoch, self._spec.seed))
        if self._cache:
            sample = self._cache.get(index, self._device if self._uses_vram else _CPU)
        else:
            sample = self._job.dataset[index]
        return self._job.transform(sample) if self._job.transform else sample
