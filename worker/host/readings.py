"""One reading of the whole host."""

import contextlib
import os
import shutil
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from uuid import UUID

import psutil

from gpufleet.cgroupfs import own_group
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB
from gpufleet.wire import CardReading, HostReading, Order
from worker.devices import owners, simulated
from worker.devices.nvidia.nvml import Cards, Nvml

# A heartbeat waits this long for the cards, then goes with their previous reading.
PATIENCE_S = 0.3


def usable_cpus(root: Path = Path("/")) -> float:
    """The cores that this process may run on, or its cgroups' quota if that is less."""
    cpus = float(len(os.sched_getaffinity(0)))
    group = own_group("cpu", root)
    for folder in group.with_ancestors if group else []:
        names = ["cpu.max"] if group and group.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if quota > 0:
                cpus = min(cpus, quota / period)
    return cpus


class Host:
    def __init__(
        self,
        home: Path,
        cpus: float | None = None,
        ram_mb: int | None = None,
        pretend: list[CardReading] | None = None,
    ) -> None:
        self._home = home
        self._cpus = cpus or usable_cpus()
        self._ram_mb = ram_mb
        self._pretend = pretend
        self._nvml = Nvml()
        self._lock = threading.Lock()
        self._cards = Cards(None)
        self._probe: Future[Cards] | None = None
        self.cards(patience_s=None)
        psutil.cpu_percent()

    def cards(self, patience_s: float | None = PATIENCE_S) -> Cards:
        if self._pretend is not None:
            return Cards(self._pretend)
        with self._lock:
            if self._probe is None or self._probe.done():
                self._probe = Future()
                threading.Thread(target=self._run_probe, args=[self._probe], daemon=True).start()
            probe = self._probe
        wait([probe], patience_s)
        return self._cards

    def _run_probe(self, probe: Future[Cards]) -> None:
        try:
            self._cards = self._nvml.read()
        except Exception as error:
            self._nvml.close()
            self._cards = Cards(None, problem=f"Its cards could not be read: {error!r}")
        probe.set_result(self._cards)

    def read(self, supervisors: Mapping[int, UUID], running: Mapping[UUID, Order]) -> HostReading:
        found = self.cards()
        real = read_memory()
        disk = shutil.disk_usage(self._home)

        def complete(card: CardReading) -> CardReading:
            if card.simulated:
                return simulated.in_use(card, running)
            card = owners.attribute(card, supervisors)
            if card.unified and real.total_mb is not None:
                used_mb = None if real.available_mb is None else real.total_mb - real.available_mb
                card = card.model_copy(update={"vram_total_mb": real.total_mb, "vram_used_mb": used_mb})
            return card

        return HostReading(
            cpus=self._cpus,
            cpu_pct=psutil.cpu_percent(),
            ram_total_mb=self._ram_mb or real.total_mb,
            ram_available_mb=real.available_mb and min(real.available_mb, self._ram_mb or real.available_mb),
            ram_free_mb=real.free_mb,
            disk_free_mb=disk.free // MIB,
            disk_total_mb=disk.total // MIB,
            driver=found.driver,
            problem=found.problem or real.problem,
            cards=None if found.cards is None else [complete(card) for card in found.cards],
        )
