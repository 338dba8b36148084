"""How many tokens may go through the model at once, in the memory that the process was given."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch

from gpufleet.hostmemory import read_memory
from gpufleet.trainer_config import RUNTIME_MB
from gpufleet.units import MIB

from .base import Base
from .data import Data
from .job_handles import JobHandle
from .lora import Lora

# Past these sizes a pass is no quicker by the token.
MOST_TOKENS = {"cpu": 1536, "cuda": 32768}
FILL = 0.8


class Trainee(Protocol):
    """What a budget needs to know of an adapter."""

    handle: JobHandle
    lora: Lora
    data: Data


def rows_of(adapter: Trainee) -> int:
    """Count the rows of the pass that an adapter's memory was estimated for."""
    return adapter.lora.settings.batch_size * adapter.handle.config.batch_cards


def sides_of(adapter: Trainee) -> int:
    return 2 if adapter.lora.settings.method == "dpo" else 1


def keep_within(limit_mb: int | None, device: torch.device) -> None:
    """Hold this process to its share of a card. The allocator gives back its cache before it outgrows it."""
    if limit_mb and device.type == "cuda":
        share = max(1, limit_mb - RUNTIME_MB["cuda"]) * MIB / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, share))


def room_mb(device: torch.device, limit_mb: int | None, ranks: int = 1) -> float:
    """Return all that this process may take of a device's memory, with what it has taken already.

    On the CPU, this host's `ranks` divide it.
    """
    if device.type == "cuda":
        room = (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) / MIB + RUNTIME_MB[
            "cuda"
        ]
    else:
        # Not the room under the cgroup's limit, as version 1 counts a model's page cache as used.
        room = (psutil.virtual_memory().available + psutil.Process().memory_info().rss) / MIB
        room = min(room, read_memory().total_mb or room) / ranks
    return float(min(room, limit_mb or room))


class TokenBudget:
    def __init__(self, base: Base, limit_mb: int | None) -> None:
        """Start with no measurement. `limit_mb` is the process's share of the device's memory, if any."""
        self._base, self._device, self._limit_mb = base, base.device, limit_mb
        self._ceiling = float("inf")
        self.bytes_per_token: float | None = None
        self.can_fuse = True
        keep_within(limit_mb, self._device)
        self._fused_tokens = 0

    @property
    def needs_measuring(self) -> bool:
        return self.bytes_per_token is None

    @property
    def pass_cost(self) -> float:
        return self._base.pass_cost

    def tokens(self, group: Sequence[Trainee]) -> int:
        """Return the most tokens in a pass that these adapters share."""
        batch_tokens = [rows_of(one) * sides_of(one) * one.data.max_length for one in group]
        wanted = min(sum(batch_tokens), self._fused_tokens)
        return int(min(self._ceiling, max(*batch_tokens, wanted)))

    def learn(self, peak_bytes: int, tokens: int) -> None:
        """Set the budget from one measured pass. Fixed costs count as the tokens', to be safe."""
        self.bytes_per_token = peak_bytes / tokens
        self._fused_tokens = min(
            MOST_TOKENS[self._device.type], int(FILL * self._free_bytes() / self.bytes_per_token)
        )

    def forget(self, adapters: Sequence[Trainee]) -> None:
        """Discard the measurement, after the adapters, and so the free memory, have changed."""
        self.bytes_per_token, self._fused_tokens = None, 0

    def can_shrink(self, rows: int) -> bool:
        """Tell whether a pass of so many rows that ran out of memory could be tried with less."""
        return rows > 1

    def shrink(self, failed_tokens: int) -> None:
        self._ceiling = failed_tokens * 2 // 3
        torch.cuda.empty_cache()

    def measured(self) -> dict[str, Any]:
        if self._device.type == "cuda":
            peak_mb = torch.cuda.max_memory_allocated() // MIB + RUNTIME_MB["cuda"]
        else:
            # Unlike getrusage, this leaves out the program that started this one.
            peak_mb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
        return {"device": self._device.type, "peak_memory_mb": peak_mb}

    def _free_bytes(self) -> float:
        limit = (self._limit_mb or float("inf")) * MIB
        free: float
        if self._device.type == "cuda":
            used = torch.cuda.memory_allocated()
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - used
            return float(min(free, limit - used - RUNTIME_MB["cuda"] * MIB))
        # RAM that nobody reserved is other jobs' too.
        free = (read_memory().available_mb or 0) * MIB / (1 if self._limit_mb else 2)
        return float(min(free, limit - psutil.Process().memory_info().rss))
