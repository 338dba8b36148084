"""The device provider for NVIDIA's cards."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from gpufleet.checks import Check
from gpufleet.wire import CardReading, Order, Training
from worker.devices import owners
from worker.devices.base import Cards, DeviceProvider, installed_trainer
from worker.devices.nvidia import checks, mps
from worker.devices.nvidia.kernel_probe import KernelProbe
from worker.devices.nvidia.numbering import CardChoice
from worker.devices.nvidia.nvml import Nvml

log = logging.getLogger(__name__)
# A heartbeat waits this long for the cards, then goes with their previous reading.
READ_TIMEOUT_S = 0.3


class Nvidia(DeviceProvider):
    def __init__(
        self,
        mps_home: Path | None = None,
        choice: CardChoice | None = None,
        kernels: KernelProbe | None = None,
    ) -> None:
        """Run jobs on shares of a card under MPS if `mps_home`, the worker's home, is given."""
        self._choice, self._kernels = choice, kernels or KernelProbe()
        self._unmatched: list[str] = []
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
            self._cards = self._offered(self._nvml.read())
        except Exception as error:
            self._nvml.close()
            self._cards = Cards(None, problem=f"Its cards could not be read: {error!r}")
        probe.set_result(self._cards)

    def _offered(self, found: Cards) -> Cards:
        if not found.cards:
            return found
        cards = [card for card in found.cards if not self._choice or self._choice.offers(card)]
        unmatched = self._choice.unmatched(found.cards) if self._choice else []
        if unmatched and unmatched != self._unmatched:
            log.warning(checks.UNMATCHED.format(", ".join(unmatched)))
        self._unmatched = unmatched
        withheld = tuple(card.uuid for card in found.cards if card.uuid and card not in cards)
        return replace(found, cards=list(map(self._kernels.without_own_use, cards)), withheld=withheld)

    def training(self) -> Training:
        return self._kernels.status(self._cards)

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
        tried = installed_trainer()
        tried = tried if tried.problem else KernelProbe().run(found)
        return [checks.check_driver(found, self._unmatched), checks.check_torch(tried, found)]


def visible_devices(cards: list[CardReading]) -> str:
    return ",".join(card.visible_as for card in cards)
