"""Choosing the provider of a host's cards."""

import os
from pathlib import Path

from worker.devices.base import DeviceProvider
from worker.devices.nvidia.kernel_probe import KernelProbe
from worker.devices.nvidia.numbering import CardChoice, listed_in
from worker.devices.nvidia.provider import Nvidia
from worker.devices.simulated import Simulated
from worker.settings import Settings


def choose_provider(home: Path, settings: Settings) -> DeviceProvider:
    if settings.simulate:
        return Simulated(settings.simulate, settings.name)
    listing = listed_in(os.environ.get("CUDA_VISIBLE_DEVICES")) if settings.cards is None else settings.cards
    return Nvidia(
        mps_home=home if settings.mps else None,
        choice=None if listing is None else CardChoice(listing),
        kernels=KernelProbe(home / "kernels.json", settings.run_as),
    )
