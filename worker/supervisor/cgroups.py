"""A launch's control groups: one folder under cgroup v2, or one per controller under v1."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from worker.supervisor import processes

_PERIOD_US = 100_000


class Cgroup:
    def __init__(self, version: int, memory: str, cpu: str) -> None:
        self.version = version
        self.memory = Path(memory)
        self.cpu = Path(cpu)
        self.folders = list(dict.fromkeys([self.memory, self.cpu]))

    def create(self, cpus: float, ram_mb: int | None) -> None:
        for folder in self.folders:
            folder.mkdir(exist_ok=True)
        quota_us = max(1000, round(cpus * _PERIOD_US))
        if self.version == 2:
            (self.cpu / "cpu.max").write_text(f"{quota_us} {_PERIOD_US}")
        else:
            (self.cpu / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
            (self.cpu / "cpu.cfs_quota_us").write_text(str(quota_us))
        if ram_mb is not None:
            self._limit_memory(str(ram_mb * 1024**2))

    def _limit_memory(self, limit: str) -> None:
        name, swap = ("memory.max", ("memory.swap.max", "0"))
        if self.version == 1:
            name, swap = "memory.limit_in_bytes", ("memory.memsw.limit_in_bytes", limit)
        (self.memory / name).write_text(limit)
        # Without this a job past its limit would crawl on in swap. Not every kernel accounts for swap.
        if (self.memory / swap[0]).exists():
            (self.memory / swap[0]).write_text(swap[1])

    def join(self) -> None:
        """Move this process, which must have one thread, into the groups."""
        for folder in self.folders:
            # Moving just the calling thread, as v1 can, spares the kernel a wait of many milliseconds.
            (folder / ("tasks" if self.version == 1 else "cgroup.procs")).write_text("0")

    def members(self) -> list[processes.Process]:
        pids: set[bytes] = set()
        for group in self._groups():
            with contextlib.suppress(OSError), open(f"{group}/cgroup.procs", "rb", buffering=0) as listing:
                pids.update(listing.read().split())
        found = (processes.look_up(int(pid)) for pid in pids)
        return [process for process in found if process and not process.dead]

    def oom_kills(self) -> int:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        return processes.counter(self.memory / name, "oom_kill")

    def remove(self) -> None:
        for group in self._groups():
            with contextlib.suppress(OSError):
                os.rmdir(group)

    def _groups(self) -> Iterator[str]:
        """Yield the groups' folders, with any that the job made inside them, innermost first."""
        for folder in self.folders:
            with contextlib.suppress(FileNotFoundError):
                # A folder with none inside it has two links.
                is_leaf = folder.stat().st_nlink == 2
                yield from [str(folder)] if is_leaf else (path for path, *_ in os.walk(folder, topdown=False))
