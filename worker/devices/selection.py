"""Choosing the provider of a host's cards."""

from pathlib import Path

from worker.devices.base import DeviceProvider
from worker.devices.nvidia.provider import Nvidia
from worker.devices.simulated import Simulated
from worker.settings import Settings


def choose_provider(home: Path, settings: Settings) -> DeviceProvider:
    if settings.simulate:
        return Simulated(settings.simulate, settings.name)
    return Nvidia(mps_home=home if settings.mps else None)
