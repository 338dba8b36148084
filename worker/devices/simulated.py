"""Pretend cards, for the demo and for tests. Jobs on them run on the CPU."""

import re
from collections.abc import Mapping
from uuid import UUID

from gpufleet.errors import UserError
from gpufleet.wire import CardReading, GpuProcess, Order


def parse_cards(text: str, node: str) -> list[CardReading]:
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


def in_use(card: CardReading, running: Mapping[UUID, Order]) -> CardReading:
    """Each running job is taken to use just what it reserved."""
    held = [
        GpuProcess(pid=None, vram_mb=share.vram_mb, launch=launch)
        for launch, order in running.items()
        for share in order.cards
        if share.uuid == card.uuid
    ]
    return card.model_copy(update={"processes": held, "vram_used_mb": sum(p.vram_mb or 0 for p in held)})
