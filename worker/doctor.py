"""Checks of this host for `gpufleet doctor`, printed as a JSON list."""

import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from gpufleet.checks import Check
from gpufleet.errors import UserError
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB, show_size
from worker.devices.base import DeviceProvider
from worker.devices.selection import choose_provider
from worker.environments.engines import find_engine
from worker.host import job_limits
from worker.host.accounts import look_up
from worker.launch import env_vars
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


def check_containers(settings: Settings, devices: DeviceProvider) -> Check:
    """Try the engines as the account that runs jobs. Only root can, so anyone else tries as themselves."""
    account = look_up(settings.run_as) if settings.run_as and os.geteuid() == 0 else None
    finding = find_engine(settings.containers, account, env_vars.of_account(account), devices)
    if finding.problem:
        return Check("containers", "warn", finding.problem, "Only jobs with an image need this mended.")
    found = f"{finding.engine.name} starts one" if finding.engine else "no engine, so no jobs with an image"
    return Check("containers", "ok", found)


def check_jobs(home: Path, devices: DeviceProvider) -> list[Check]:
    """Check what depends on the options of the worker in `home`."""
    try:
        settings = Settings.load(home, {})
        accounts = sorted({*settings.user_map.values(), *filter(None, [settings.run_as])})
        shared_memory = job_limits.check_shared_memory([look_up(name).name for name in accounts])
    except (UserError, OSError) as error:
        return [Check("options", "warn", str(error), "Run this as the worker's account, with its --home.")]
    return [shared_memory, check_containers(settings, devices)]


def main() -> None:
    home = Path(sys.argv[1])
    # With the default settings, so that the real cards are checked even where a worker simulates others.
    devices = choose_provider(home, Settings.model_construct())
    of_jobs = [*job_limits.check_inherited(home), *check_jobs(home, devices)]
    checks = [*devices.checks(), check_memory(), check_disk(home), *of_jobs]
    print(json.dumps([asdict(check) for check in checks]))


if __name__ == "__main__":
    main()
