"""Checks of the NVIDIA driver and of torch's CUDA build, for `gpufleet doctor`."""

import json
import subprocess
import sys

from gpufleet.checks import Check
from worker.devices.base import Cards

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
    if unhealthy := [f"card {card.index}: {card.problem}" for card in found.cards if card.problem]:
        return Check("driver", "fail", "; ".join(unhealthy), "The other cards keep taking jobs meanwhile.")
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
