"""Finding the build of torch for this host, before NVML's Python binding is installed."""

import ctypes
import multiprocessing
from multiprocessing.connection import Connection

from gpufleet import torch_builds
from gpufleet.errors import UserError

TIMEOUT_S = 60
_DRIVER_NOT_LOADED = 9
_REMEDY = "Mend that, or name torch's build, as in --torch cu126 or --torch cpu."


def fitting_build() -> tuple[str, str]:
    """Return the name of the build, and why it is that one. NVML may hang or crash, so a child asks it."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_send_cards, args=[theirs], daemon=True)
    child.start()
    theirs.close()
    try:
        found = ours.recv() if ours.poll(TIMEOUT_S) else None
    except EOFError:
        found = None
    child.kill()
    if found is None:
        raise UserError(f"The NVIDIA driver does not answer; see nvidia-smi. {_REMEDY}")
    driver, capabilities = found
    if not driver:
        return torch_builds.CPU, "this host has no NVIDIA driver"
    if not (build := torch_builds.choose(driver, capabilities)):
        raise UserError(f"{torch_builds.advice(driver, capabilities)} {_REMEDY}")
    listed = ", ".join(f"{major}.{minor}" for major, minor in sorted(set(capabilities)))
    return build.name, f"this host has driver {driver} and compute capability {listed}"


def _send_cards(pipe: Connection) -> None:
    pipe.send(_read_cards())


def _read_cards() -> tuple[str, list[torch_builds.Capability]] | None:
    """Return the driver's version, empty if there is none, and each card's compute capability."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "", []
    if status := nvml.nvmlInitWithFlags(0):
        return ("", []) if status == _DRIVER_NOT_LOADED else None
    driver, count = ctypes.create_string_buffer(80), ctypes.c_uint()
    if nvml.nvmlSystemGetDriverVersion(driver, 80) or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return None
    capabilities = []
    for index in range(count.value):
        card, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card))
            or nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor))
        ):
            capabilities.append((major.value, minor.value))
    return driver.value.decode(), capabilities
