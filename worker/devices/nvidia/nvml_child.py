"""The only code that calls NVML. It runs as a child process, because NVML can hang or crash.

Each line on standard input is a JSON list of card indices to skip. The answer is one JSON line on the
driver, then one for each card that is not skipped: the card, or its MIG slices.
"""

import json
import re
import sys
from collections.abc import Callable
from typing import Any

import pynvml

MIB = 1024**2
_UNIFIED_NAMES = re.compile(r"\b(GB10|Jetson|Orin|Xavier|Thor|Tegra|nvgpu)\b", re.IGNORECASE)
_AMPERE = (8, 0)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
RESET = "run nvidia-smi --gpu-reset on it, or reboot"
_FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus; reboot the host",
    pynvml.NVML_ERROR_RESET_REQUIRED: f"it needs a reset; {RESET}",
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: "it is short of power; check its cables",
}


class Device:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.problem = ""

    def ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Run one query, and return None if it fails in any way."""
        try:
            return query(self.handle, *arguments)
        except Exception as error:
            self.problem = self.problem or _FATAL.get(getattr(error, "value", None), "")
            return None

    def read(self) -> dict[str, Any]:
        name = self.ask(pynvml.nvmlDeviceGetName) or ""
        # Version 2 leaves what the driver keeps for itself out of `used`.
        memory = self.ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
        memory = memory or self.ask(pynvml.nvmlDeviceGetMemoryInfo)
        total_mb = _mb(memory and memory.total) or None
        rates = self.ask(pynvml.nvmlDeviceGetUtilizationRates)
        compute = self.ask(pynvml.nvmlDeviceGetComputeRunningProcesses)
        graphics = self.ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses)
        held = {process.pid: _mb(process.usedGpuMemory) for process in [*(graphics or []), *(compute or [])]}
        drawing = {process.pid for process in graphics or []}
        capability = self.ask(pynvml.nvmlDeviceGetCudaComputeCapability)
        pci = self.ask(pynvml.nvmlDeviceGetPciInfo)
        return {
            "uuid": self.ask(pynvml.nvmlDeviceGetUUID) or "",
            "type": name,
            "unified": bool(_UNIFIED_NAMES.search(name)),
            "has_bf16": (capability or _AMPERE) >= _AMPERE,
            "compute_capability": capability,
            "pci_address": (pci.domain, pci.bus, pci.device) if pci else (),
            "vram_driver_mb": _mb(getattr(memory, "reserved", 0)) or 0,
            "vram_total_mb": total_mb,
            "vram_used_mb": _mb(memory.used) if total_mb else None,
            "utilization_pct": rates and rates.gpu,
            "temperature_c": self.ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            "power_w": _watts(self.ask(pynvml.nvmlDeviceGetPowerUsage)),
            "power_limit_w": _watts(self.ask(pynvml.nvmlDeviceGetEnforcedPowerLimit)),
            "processes": [
                {"pid": pid, "vram_mb": vram_mb, "computes": pid not in drawing}
                for pid, vram_mb in held.items()
            ],
            "attributed": compute is not None and None not in held.values(),
            "problem": self._health(),
            "is_counted_by_cuda": not self.problem,
        }

    def _health(self) -> str:
        kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        errors = self.ask(pynvml.nvmlDeviceGetTotalEccErrors, *kind)
        return self.problem or (f"it had {errors} uncorrected memory errors; {RESET}" if errors else "")

    def slices(self) -> list["Device"] | None:
        """Return the card's MIG slices, or None unless MIG is on."""
        mode = self.ask(pynvml.nvmlDeviceGetMigMode)
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
        count = self.ask(pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0
        handles = (self.ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, slot) for slot in range(count))
        return [Device(handle) for handle in handles if handle]


def _mb(count: int | None) -> int | None:
    return None if count is None or count >= 2**63 else count // MIB


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def read_card(index: int) -> list[dict[str, Any]]:
    try:
        device = Device(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        problem = _FATAL.get(error.value, f"the driver can't open it ({error})")
        return [{"uuid": "", "problem": problem, "is_counted_by_cuda": False}]
    card = device.read()
    slices = device.slices()
    if slices is None:
        return [card]
    if not slices:
        problem = card["problem"] or "MIG is on but it has no slices; create some"
        return [{**card, "problem": problem, "is_counted_by_cuda": False}]
    return [
        {
            **reading,
            "type": reading["type"] or f"{card['type']} MIG",
            "mig_parent": card["uuid"] or f"card {index}",
            "parent_index": index,
            "compute_capability": card["compute_capability"],
            "has_bf16": card["has_bf16"],
            "temperature_c": card["temperature_c"],
            "problem": reading["problem"] or card["problem"],
        }
        for reading in (piece.read() for piece in slices)
    ]


def read_driver() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return {"count": 0}
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return {
                "problem": "The NVIDIA driver and its library differ in version (mismatch). Reboot the host."
            }
        return {"problem": f"The NVIDIA driver does not answer ({error}). Check nvidia-smi."}
    try:
        return {"count": count, "driver": pynvml.nvmlSystemGetDriverVersion()}
    except pynvml.NVMLError:
        return {"count": count}


def main() -> None:
    for line in sys.stdin:
        skipped = json.loads(line)
        driver = read_driver()
        print(json.dumps(driver), flush=True)
        for index in range(driver.get("count", 0)):
            if index not in skipped:
                print(json.dumps(read_card(index)), flush=True)


if __name__ == "__main__":
    main()
