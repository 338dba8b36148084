"""The device provider for simulated cards, for the demo and for tests. Jobs on them run on the CPU."""

import re
from collections.abc import Mapping
from pathlib import Path
from uuid import UUID

from gpufleet.checks import Check
from gpufleet.errors import UserError
from gpufleet.wire import CardReading, GpuProcess, Order
from worker.devices.base import Cards, DeviceProvider


class Simulated(DeviceProvider):
    def __init__(self, listing: str, node: str) -> None:
        """Make the cards that `listing`, the value of --simulate, names."""
        self._cards = _parse_cards(listing, node)

    def read(self) -> Cards:
        return Cards(self._cards)

    def attribute(
        self, card: CardReading, supervisors: Mapping[int, UUID], running: Mapping[UUID, Order]
    ) -> CardReading:
        """Return the reading as if each running job used just what it reserved."""
        held = [
            GpuProcess(pid=None, vram_mb=share.vram_mb, launch=launch)
            for launch, order in running.items()
            for share in order.cards
            if share.uuid == card.uuid
        ]
        return card.model_copy(update={"processes": held, "vram_used_mb": sum(p.vram_mb or 0 for p in held)})

    def job_variables(self, cards: list[CardReading]) -> dict[str, str]:
        # On a host with real cards, the index of a simulated one would name one of those.
        visible = "" if Path("/dev/nvidiactl").exists() else ",".join(str(card.index) for card in cards)
        marker = {"GPUFLEET_SIMULATED": "1"} if cards else {}
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible, **marker}

    def container_arguments(self, engine: str, cards: list[CardReading]) -> list[str]:
        return []

    def container_variables(self, cards: list[CardReading]) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}

    def checks(self) -> list[Check]:
        return []


def _parse_cards(text: str, node: str) -> list[CardReading]:
    cards = []
    for index, item in enumerate(text.split(",")):
        match = re.fullmatch(r"([^:]{1,100}):([1-9][0-9]{0,7})(:unified)?", item.strip(), re.IGNORECASE)
        if not match:
            raise UserError(
                f"--simulate: {item!r} is not type:MiB or type:MiB:unified. "
                "An example: rtx-4090:24564,jetson-orin:8192:unified"
            )
        cards.append(
            CardReading(
                uuid=f"SIM-{node}-{index}",
                index=index,
                type=match[1],
                vram_total_mb=int(match[2]),
                unified=bool(match[3]),
                simulated=True,
            )
        )
    return cards
