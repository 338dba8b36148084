"""NVIDIA's Multi-Process Service: jobs that share a card run side by side, each capped at its share."""

import shutil
import subprocess
import threading
from pathlib import Path

from gpufleet.errors import UserError
from gpufleet.wire import CardReading, Order
from worker.settings import Settings, inherited_environment

CONTROL = "nvidia-cuda-mps-control"
_starting = threading.Lock()


def check(settings: Settings) -> None:
    if not shutil.which(CONTROL):
        raise UserError(f"--mps needs {CONTROL}, which comes with the driver. Install it, or give --no-mps.")
    if settings.user_map:
        raise UserError(
            "MPS serves one account at a time, so it can't be used with --user-map. Use --run-as."
        )


def environment(home: Path, order: Order, cards: list[CardReading]) -> dict[str, str]:
    """Return the variables that cap a job at its shares. Start the daemon, which outlives the worker."""
    if not cards or any(share.whole for share in order.cards) or any(card.mig_parent for card in cards):
        return {}
    pipes = {"CUDA_MPS_PIPE_DIRECTORY": str(home / "mps")}
    env = inherited_environment() | pipes | {"CUDA_MPS_LOG_DIRECTORY": str(home / "mps")}
    # The daemon sees every card in bus order, so that a job's indices mean the same with it as without.
    env = {name: value for name, value in env.items() if name != "CUDA_VISIBLE_DEVICES"}
    env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    with _starting:
        (home / "mps").mkdir(mode=0o755, exist_ok=True)
        if _control([], "get_server_list\n", env) and _control(["-d"], "", env):
            raise OSError(f"the MPS daemon did not start; see {home / 'mps' / 'control.log'}")
    shares = {share.uuid: share.vram_mb for share in order.cards}
    limits = ",".join(f"{card.uuid}={shares[card.uuid]}M" for card in cards)
    return pipes | {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": limits}


def _control(arguments: list[str], commands: str, env: dict[str, str]) -> int:
    quiet = subprocess.DEVNULL
    try:
        return subprocess.run(
            [CONTROL, *arguments], input=commands.encode(), env=env, stdout=quiet, stderr=quiet, timeout=30
        ).returncode
    except subprocess.TimeoutExpired:
        return 1
