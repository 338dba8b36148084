"""Booking and releasing what launches hold. Call under the lock."""

from fleet.cluster.node_state import CardView, NodeView
from fleet.core import sql
from fleet.inventory.models import WHOLE_CARD_PPM, Gpu
from fleet.jobs.models import Launch, Reservation
from gpufleet.states import NodeState
from scheduler import Allocation, CardUse


def cards_of(view: NodeView) -> dict[int, CardView]:
    """Return the cards by index. One that vanished yields its index to the card now listed there."""
    return {card.gpu.index: card for card in sorted(view.cards, key=lambda card: not card.gpu.missing)}


def why_untestable(view: NodeView) -> str:
    """Say why a node can't take a selftest or a link test now. A cordon or a quarantine is no reason."""
    if view.state == NodeState.OFFLINE or view.reading is None:
        return view.reason
    if not view.node.facts.get("runs_tests"):
        return "its worker is too old; upgrade it"
    return view.reading.problem.rstrip(".") or "its disk is full" * view.disk_is_full


def still_fits(view: NodeView, allocation: Allocation, is_test: bool = False) -> bool:
    """Tell whether an allocation, which was planned outside the lock, fits the node as it is now."""
    cards = cards_of(view)
    ram_mb = allocation.ram_mb + sum(launch.ram_mb for launch in view.launches)
    return (
        (not why_untestable(view) if is_test else view.state == NodeState.ONLINE)
        and view.has_slot
        and view.reserved_cpus + allocation.cpus <= (view.cpus or 0) + 1e-6
        and ram_mb <= (view.ram_mb or ram_mb)
        and all(use.index in cards and _has_room(cards[use.index], use, is_test) for use in allocation.cards)
    )


def _has_room(card: CardView, use: CardUse, is_test: bool) -> bool:
    if (card.problem if is_test else card.unavailable) or card.is_taken_whole:
        return False
    return not card.reservations if use.whole else card.reserved_mb + use.reserved_mb <= (card.usable_mb or 0)


def book(view: NodeView, launch: Launch, allocation: Allocation) -> None:
    """Reserve a launch's cards. The database refuses to overbook one, whatever this code believes."""
    view.launches.append(launch)
    for use in allocation.cards:
        card = cards_of(view)[use.index]
        # Of the total, which unlike the usable share an admin can't change under a running job.
        share_ppm = use.reserved_mb * WHOLE_CARD_PPM // (card.gpu.vram_total_mb or 1)
        ppm = WHOLE_CARD_PPM if use.whole else share_ppm
        sql.update(Gpu, {"pk": card.gpu.pk}, booked_ppm=sql.Plus(ppm))
        held = Reservation(launch=launch, gpu=card.gpu, vram_mb=use.reserved_mb, ppm=ppm, whole=use.whole)
        card.reservations.append(sql.insert(held))


def release(launch: Launch) -> None:
    """Free a launch's cards."""
    for gpu_id, ppm in sql.values(Reservation, "gpu", "ppm", launch=launch.pk):
        sql.update(Gpu, {"pk": gpu_id}, booked_ppm=sql.Plus(-ppm), idle_since=None)
