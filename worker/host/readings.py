"""Reading the host's CPUs, memory, disk and cards for a heartbeat."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from uuid import UUID

import psutil

from gpufleet.cgroupfs import own_group
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB
from gpufleet.wire import CardReading, HostReading, Order
from worker.devices.base import DeviceProvider


def usable_cpus(root: Path = Path("/")) -> float:
    """Count the cores that this process may run on, or return its cgroups' quota if that is less."""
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
        self, home: Path, devices: DeviceProvider, cpus: float | None = None, ram_mb: int | None = None
    ) -> None:
        self.devices = devices
        self._home = home
        self._cpus = cpus or usable_cpus()
        self._ram_mb = ram_mb
        # Both first readings are slow or meaningless, so they are taken before any heartbeat.
        devices.read()
        psutil.cpu_percent()

    def read(self, supervisors: Mapping[int, UUID], running: Mapping[UUID, Order]) -> HostReading:
        found = self.devices.read()
        real = read_memory()
        disk = shutil.disk_usage(self._home)

        def complete(card: CardReading) -> CardReading:
            card = self.devices.attribute(card, supervisors, running)
            if card.unified and not card.simulated and real.total_mb is not None:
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
            withheld=list(found.withheld),
            problem=found.problem or real.problem,
            cards=None if found.cards is None else [complete(card) for card in found.cards],
        )
