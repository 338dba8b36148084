"""Checks what NVML reads of a card, which the fleet schedules by, against what torch finds there."""

import importlib.util
from dataclasses import dataclass, field
from typing import Any

import torch

from gpufleet import torch_builds
from gpufleet.units import MIB

from .report import Failed, Skipped

_TAKEN_MB = 512
_NO_BINDING = "The NVML binding is not installed. Run: pip install nvidia-ml-py"


@dataclass(frozen=True)
class Driver:
    version: str = ""
    capabilities: list[tuple[int, int]] = field(default_factory=list)
    problem: str = ""

    def advice(self) -> str:
        return torch_builds.advice(self.version, self.capabilities, torch.version.cuda or "")


def read_driver() -> Driver:
    """Return the driver's version and its cards' compute capabilities. A host with no driver has neither."""
    if not importlib.util.find_spec("pynvml"):
        return Driver()
    import pynvml

    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        capabilities = [tuple(pynvml.nvmlDeviceGetCudaComputeCapability(card)) for card in cards]
        return Driver(pynvml.nvmlSystemGetDriverVersion(), capabilities)
    except pynvml.NVMLError_LibraryNotFound:
        return Driver()
    except pynvml.NVMLError as error:
        return Driver(problem=f"NVML says: {error}.")


def check(device: torch.device) -> str:
    if device.type != "cuda":
        raise Skipped("It needs a card.")
    if not importlib.util.find_spec("pynvml"):
        raise Failed(_NO_BINDING)
    import pynvml

    pynvml.nvmlInit()
    seen = torch.cuda.get_device_properties(device)
    card = _card_with(pynvml, str(seen.uuid))
    try:
        before = pynvml.nvmlDeviceGetMemoryInfo(card)
    except pynvml.NVMLError_NotSupported:
        raise Skipped(
            "NVML has no memory readings for this card, as where it shares the host's RAM."
        ) from None
    # The driver keeps some memory for itself, which NVML counts and CUDA doesn't.
    if not 0.9 * before.total <= seen.total_memory <= 1.01 * before.total:
        raise Failed(
            f"NVML reads {before.total // MIB:,} MiB in all, and torch {seen.total_memory // MIB:,}."
        )
    # The first allocation also makes the CUDA context.
    held = [torch.zeros(1, device=device)]
    torch.cuda.empty_cache()
    used = pynvml.nvmlDeviceGetMemoryInfo(card).used
    held.append(torch.empty(_TAKEN_MB * MIB, dtype=torch.uint8, device=device))
    rise_mb = (pynvml.nvmlDeviceGetMemoryInfo(card).used - used) // MIB
    if abs(rise_mb - _TAKEN_MB) > _TAKEN_MB / 8:
        raise Failed(
            f"torch took {_TAKEN_MB} MiB, and NVML saw use change by {rise_mb:,}. "
            "If another program is using the card, run this again when the card is idle."
        )
    return (
        f"NVML reads {before.total // MIB:,} MiB in all, and torch {seen.total_memory // MIB:,}. "
        f"NVML saw {rise_mb} MiB of the {_TAKEN_MB} that torch took."
    )


def _card_with(pynvml: Any, uuid: str) -> Any:
    """Return NVML's handle of the card or MIG slice that CUDA knows by this UUID."""
    for prefix in ("GPU", "MIG"):
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument):
            continue
    raise Failed(f"NVML has no card with the UUID {uuid}, which torch uses.")
