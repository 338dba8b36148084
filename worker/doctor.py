"""Checks of this host for `gpufleet doctor`, printed as a JSON list."""

import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from gpufleet.checks import Check
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB, show_size
from worker.devices.selection import choose_provider
from worker.host import containment
from worker.settings import Settings

LOW_DISK_MB = 5 * 1024


def check_disk(home: Path) -> Check:
    existing = next(path for path in (home, *home.parents) if path.exists())
    if not os.access(existing, os.W_OK):
        return Check("disk", "fail", f"{existing} is not writable.", "Give a --home that this account owns.")
    free_mb = shutil.disk_usage(existing).free // MIB
    found = f"{show_size(free_mb)} free at {existing}"
    if free_mb < LOW_DISK_MB:
        status = "fail" if free_mb < 256 else "warn"
        return Check("disk", status, found, "Free some space, or move the worker's --home to a larger disk.")
    return Check("disk", "ok", found)


def check_memory() -> Check:
    memory = read_memory()
    if memory.problem:
        return Check(
            "memory", "fail", memory.problem, "Correct that limit; until then no job is placed here."
        )
    return Check(
        "memory", "ok", f"{show_size(memory.available_mb)} of {show_size(memory.total_mb)} available"
    )


def check_limits() -> Check:
    if parents := containment.find_parents():
        return Check("limits", "ok", f"enforced by {containment.describe(parents)}")
    fix = "For hard limits, run the worker from its unit: gpufleet worker --write-unit /etc/systemd/system"
    return Check("limits", "warn", "From this shell, RAM and CPU limits are enforced by watching.", fix)


def main() -> None:
    home = Path(sys.argv[1])
    # With the default settings, so that the real cards are checked even where a worker simulates others.
    devices = choose_provider(home, Settings.model_construct())
    checks = [*devices.checks(), check_memory(), check_disk(home), check_limits()]
    print(json.dumps([asdict(check) for check in checks]))


if __name__ == "__main__":
    main()
