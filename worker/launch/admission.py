"""The last check before a launch starts: that the memory reserved for it is really free."""

import time
from collections.abc import Callable

from gpufleet.units import show_size
from gpufleet.wire import CardReading, Order
from worker.devices import owners

READ_EVERY_S = 0.25
NOTICE_EVERY_S = 5.0


def ram_shortfall(order: Order, cards: list[CardReading], available_mb: int | None) -> str:
    """Describe the RAM that a launch lacks. Return "" if it lacks none, or if the host can't tell."""
    unified = {card.uuid for card in cards if card.unified and not card.simulated}
    needed_mb = (order.ram_mb or 0) + sum(
        share.needs_free_mb for share in order.cards if share.uuid in unified
    )
    if available_mb is None or needed_mb <= available_mb:
        return ""
    return f"it needs {show_size(needed_mb)} of RAM and {show_size(available_mb)} is available"


def vram_shortfall(order: Order, cards: list[CardReading]) -> str:
    by_uuid = {card.uuid: card for card in cards}
    for share in order.cards:
        card = by_uuid.get(share.uuid)
        if card is None:
            return f"the driver no longer lists its card {share.uuid}"
        if card.problem:
            return f"card {card.index} is unhealthy: {card.problem}"
        if card.unified or card.vram_total_mb is None or card.vram_used_mb is None:
            continue
        # What a whole card must have free is set against its total, the driver's own part included.
        free_mb = card.vram_total_mb - card.vram_used_mb - (0 if share.whole else card.vram_driver_mb)
        if share.needs_free_mb > free_mb:
            return (
                f"it needs {show_size(share.needs_free_mb)} on card {card.index} "
                f"and {show_size(free_mb)} is free{_held_by(card)}"
            )
    return ""


def _held_by(card: CardReading) -> str:
    largest = max(owners.attribute(card, {}).processes, key=lambda p: p.vram_mb or 0, default=None)
    return (
        f", held by {largest.command} (pid {largest.pid}, {largest.user})" if largest and largest.pid else ""
    )


def wait_for_memory(
    shortfall: Callable[[], str],
    timeout_s: float,
    add_notice: Callable[[str], None],
    interrupted: Callable[[float], bool],
    clock: Callable[[], float] = time.monotonic,
) -> str:
    """Wait out a shortfall, and return what is left of it. `interrupted` sleeps, and reports a stop."""
    began_s = clock()
    notices = 0
    while (short := shortfall()) and (waited_s := clock() - began_s) < timeout_s:
        if waited_s >= notices * NOTICE_EVERY_S:
            add_notice(f"Waiting for memory ({waited_s:.0f} of {timeout_s:g} s): {short}.")
            notices += 1
        if interrupted(READ_EVERY_S):
            break
    return short
