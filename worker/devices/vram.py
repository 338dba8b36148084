"""Keeping jobs on a shared card inside their shares."""

from gpufleet.states import Reason
from gpufleet.units import show_size
from gpufleet.wire import CardReading
from worker.launch.runner import Launch

# The CUDA context, which a job's own accounting leaves out, takes a few hundred MiB.
TOLERANCE_MB = 256


def watch(card: CardReading, launches: list[Launch]) -> None:
    """Record peaks. Flag a job over its share, and stop it if a neighbour can no longer get its own."""
    if card.simulated:
        return
    _stop_strays(card, launches)
    shares = {
        launch: share
        for launch in launches
        if launch.order and not launch.ending
        for share in launch.order.cards
        if share.uuid == card.uuid
    }
    used_mb = {
        launch: sum(process.vram_mb or 0 for process in card.processes if process.launch == launch.id)
        for launch in shares
    }
    for launch, mb in used_mb.items():
        if mb:
            launch.peak_vram_mb = max(launch.peak_vram_mb or 0, mb)
    if not card.attributed or card.vram_total_mb is None or card.vram_used_mb is None:
        return
    excess_mb = {
        launch: used_mb[launch] - share.vram_mb
        for launch, share in shares.items()
        if share.vram_mb and not share.whole
    }
    over = [launch for launch, mb in excess_mb.items() if mb > TOLERANCE_MB]
    owed_mb = sum(-mb for mb in excess_mb.values() if mb < 0)
    endangered = owed_mb > card.vram_total_mb - card.vram_driver_mb - card.vram_used_mb
    for launch in over:
        facts = (
            f"It uses {show_size(used_mb[launch])} on card {card.index}, "
            f"over its share of {show_size(shares[launch].vram_mb)}"
        )
        launch.add_notice(
            f"vram_overrun_{card.index}", f"{facts}. It is stopped if a neighbour needs the room."
        )
        if endangered and launch is max(over, key=excess_mb.__getitem__):
            detail = f"{facts}, and a neighbour needs the room. Raise resources.vram."
            _stop(launch, launches, detail)


def _stop_strays(card: CardReading, launches: list[Launch]) -> None:
    """Stop a job whose index has come to mean this card, as another was lost after the job had started."""
    computing = {process.launch for process in card.processes if process.computes}
    for launch in launches if card.cuda_name == card.uuid else ():
        own = {share.uuid for share in launch.order.cards} if launch.order else set()
        if launch.id in computing and own and card.uuid not in own and not launch.ending:
            why = "CUDA numbers the cards anew when one is lost"
            _stop(
                launch, launches, f"It ran on card {card.index}, which is not its own: {why}. Run it again."
            )


def _stop(launch: Launch, launches: list[Launch], detail: str) -> None:
    attached_launches = [other for other in launches if other.order and other.order.base_launch == launch.id]
    for one in (*attached_launches, launch):
        one.stop(Reason.VRAM_OVERRUN, detail)
