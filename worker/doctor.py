"""Checks of this host for `gpufleet doctor`, printed as a JSON list."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from gpufleet.checks import Check
from gpufleet.hostmemory import read_memory
from gpufleet.units import MIB, show_size
from worker.devices.nvidia.nvml import Cards, Nvml
from worker.host import containment

LOW_DISK_MB = 5 * 1024
_TORCH_PROBE = """
import importlib.util, json, torch
usable = torch.cuda.is_available() and torch.ones(2, device="cuda").sum().item() == 2
missing = [name for name in ("transformers", "peft") if not importlib.util.find_spec(name)]
print(json.dumps([torch.__version__, torch.version.cuda, usable, missing]))
"""


def check_driver(found: Cards) -> Check:
    if found.cards is None:
        return Check(
            "driver", "fail", found.problem, "Reboot, or reinstall the driver, until nvidia-smi works."
        )
    if sick := [f"card {card.index}: {card.problem}" for card in found.cards if card.problem]:
        return Check("driver", "fail", "; ".join(sick), "The other cards keep taking jobs meanwhile.")
    if not found.cards:
        return Check(
            "driver", "warn", "No NVIDIA card was found.", "If this host has one, install its driver."
        )
    return Check("driver", "ok", f"{found.driver}, with {', '.join(card.type for card in found.cards)}")


def check_torch(has_cards: bool) -> Check:
    install = "Install gpufleet with its train extra to run adapter jobs here."
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _TORCH_PROBE], capture_output=True, text=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        return Check("torch", "fail", "torch hangs while starting CUDA.", "Check nvidia-smi, or reboot.")
    if "No module named 'torch'" in probe.stderr:
        return Check("torch", "warn", "torch is not installed.", install)
    reinstall = "Install a torch build that matches this driver: see pytorch.org/get-started."
    if probe.returncode:
        return Check("torch", "fail", "".join(probe.stderr.strip().splitlines()[-1:]), reinstall)
    version, cuda, usable, missing = json.loads(probe.stdout.splitlines()[-1])
    if has_cards and not usable:
        return Check("torch", "fail", f"torch {version} can't use this host's cards.", reinstall)
    if missing:
        return Check("torch", "warn", f"torch {version}, without {' and '.join(missing)}.", install)
    return Check("torch", "ok", f"{version}, on {f'CUDA {cuda}' if usable else 'the CPU'}")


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
    nvml = Nvml()
    found = nvml.read()
    nvml.close()
    checks = [
        check_driver(found),
        check_torch(bool(found.cards)),
        check_memory(),
        check_disk(Path(sys.argv[1])),
        check_limits(),
    ]
    print(json.dumps([asdict(check) for check in checks]))


if __name__ == "__main__":
    main()
