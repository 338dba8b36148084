"""The device provider for NVIDIA's cards."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from uuid import UUID

from gpufleet.checks import Check
from gpufleet.wire import CardReading, Order
from worker.devices import owners
from worker.devices.base import Cards, DeviceProvider
from worker.devices.nvidia import checks, mps
from worker.devices.nvidia.nvml import Nvml

# A heartbeat waits this long for the cards, then goes with their previous reading.
READ_TIMEOUT_S = 0.3


class Nvidia(DeviceProvider):
    def __init__(self, mps_home: Path | None = None) -> None:
        """Run jobs on shares of a card under MPS if `mps_home`, the worker's home, is given."""
        self._mps_home = mps_home
        self._nvml = Nvml()
        self._lock = threading.Lock()
        self._cards = Cards(None)
        self._probe: Future[Cards] | None = None

    def read(self, timeout_s: float | None = READ_TIMEOUT_S) -> Cards:
        timeout_s = timeout_s if self._probe else None  # The first reading has none to fall back on.
        with self._lock:
            if self._probe is None or self._probe.done():
                self._probe = Future()
                threading.Thread(target=self._run_probe, args=[self._probe], daemon=True).start()
            probe = self._probe
        wait([probe], timeout_s)
        return self._cards

    def _run_probe(self, probe: Future[Cards]) -> None:
        try:
            self._cards = self._nvml.read()
        except Exception as error:
            self._nvml.close()
            self._cards = Cards(None, problem=f"Its cards could not be read: {error!r}")
        probe.set_result(self._cards)

    def attribute(
        self, card: CardReading, supervisors: Mapping[int, UUID], running: Mapping[UUID, Order]
    ) -> CardReading:
        return owners.attribute(card, supervisors)

    def job_variables(self, cards: list[CardReading]) -> dict[str, str]:
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible_devices(cards)}

    def share_variables(self, order: Order, cards: list[CardReading]) -> dict[str, str]:
        return mps.environment(self._mps_home, order, cards) if self._mps_home else {}

    def container_arguments(self, engine: str, cards: list[CardReading]) -> list[str]:
        if engine == "podman":
            return [f"--device=nvidia.com/gpu={card.uuid}" for card in cards]
        return [f'--gpus="device={",".join(card.uuid for card in cards)}"'] if cards else []

    def container_variables(self, cards: list[CardReading]) -> dict[str, str]:
        # CUDA images ask for every card unless told otherwise.
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(cards)))),
            "NVIDIA_VISIBLE_DEVICES": ",".join(card.uuid for card in cards) or "void",
        }

    def checks(self) -> list[Check]:
        found = self.read(timeout_s=None)
        self._nvml.close()
        return [checks.check_driver(found), checks.check_torch(bool(found.cards))]


def visible_devices(cards: list[CardReading]) -> str:
    return ",".join(card.uuid if card.mig_parent else str(card.index) for card in cards)
