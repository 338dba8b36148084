"""Checks of the NVIDIA driver and of torch's CUDA build, for `gpufleet doctor`."""

from collections.abc import Sequence

from gpufleet.checks import Check
from gpufleet.wire import Training
from worker.devices.base import Cards

UNMATCHED = "--cards or CUDA_VISIBLE_DEVICES names no card of this host: {}."


def check_driver(found: Cards, unmatched: Sequence[str] = ()) -> Check:
    if found.cards is None:
        return Check(
            "driver", "fail", found.problem, "Reboot, or reinstall the driver, until nvidia-smi works."
        )
    if unhealthy := [f"card {card.index}: {card.problem}" for card in found.cards if card.problem]:
        return Check("driver", "fail", "; ".join(unhealthy), "The other cards keep taking jobs meanwhile.")
    if unmatched:
        return Check("driver", "warn", UNMATCHED.format(", ".join(unmatched)), "`nvidia-smi -L` lists them.")
    if not found.cards and found.withheld:
        return Check("driver", "warn", "No card is offered.", "See --cards and CUDA_VISIBLE_DEVICES.")
    if not found.cards:
        return Check(
            "driver", "warn", "No NVIDIA card was found.", "If this host has one, install its driver."
        )
    return Check("driver", "ok", f"{found.driver}, with {', '.join(card.type for card in found.cards)}")


def check_torch(tried: Training, found: Cards) -> Check:
    if tried.problem:
        return Check(
            "torch", "warn" if "not installed" in tried.problem else "fail", f"{tried.problem}.", tried.remedy
        )
    index_of = {card.uuid: card.index for card in found.cards or ()}
    if tried.cards:
        failures = "; ".join(f"card {index_of[uuid]}: {why}" for uuid, why in tried.cards.items())
        return Check("torch", "fail", failures, tried.remedy)
    if full := ", ".join(str(index_of[uuid]) for uuid in tried.untried):
        return Check(
            "torch", "warn", f"{tried.torch}; not tried on card {full}, which is in use.", "Try again later."
        )
    return Check("torch", "ok", f"{tried.torch}, on {'every working card' if found.cards else 'the CPU'}")
