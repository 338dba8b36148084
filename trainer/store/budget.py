"""How much memory a cache may take."""

from gpufleet.hostmemory import Memory

HEADROOM_MB = 1024
_MARGIN_MB = 256


def cache_budget_mb(wanted_mb: int, available_mb: int, headroom_mb: int) -> int:
    """Return the size wanted if it fits, or else a little less than what is free, since readings move."""
    room_mb = available_mb - headroom_mb
    return wanted_mb if wanted_mb <= room_mb else max(0, room_mb - _MARGIN_MB)


def ram_budget_mb(memory: Memory, max_usage: float) -> int:
    """Return `max_usage` of the job's RAM, limited to what is available, or 0 if that is unknown."""
    if memory.total_mb is None or memory.available_mb is None:
        return 0
    headroom_mb = min(HEADROOM_MB, memory.total_mb // 4)
    return cache_budget_mb(int(memory.total_mb * max_usage), memory.available_mb, headroom_mb)


def may_pin(memory: Memory, step_mb: float, reserve_mb: int = HEADROOM_MB) -> bool:
    """Tell whether `step_mb` can be page-locked. Only free memory counts, and not the page cache."""
    if memory.free_mb is None or memory.available_mb is None:
        return False
    return min(memory.free_mb, memory.available_mb) - step_mb >= reserve_mb


def vram_budget_bytes(free_bytes: int, total_bytes: int, max_usage: float) -> int:
    """Return what is left under `max_usage` of the card, counting every process on it."""
    return max(0, int(total_bytes * max_usage) - (total_bytes - free_bytes))
