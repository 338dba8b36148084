"""Each user's recent use of the fleet, for fair share."""

import math
from collections.abc import Iterable, Mapping

from .model import Job, Request, Settings

_CPUS_PER_CARD = 16
_HALF_LIFE_S = Settings().half_life_s


def accrue_usage(
    usage: float, elapsed_s: float, cards: float = 0, half_life_s: float = _HALF_LIFE_S
) -> float:
    """Return a user's usage `elapsed_s` later, if they held `cards` all the while (see `cards_held`)."""
    kept = math.pow(0.5, max(elapsed_s, 0) / half_life_s)
    return usage * kept + cards * half_life_s / math.log(2) * (1 - kept)


def cards_held(request: Request, card_mb: float = 24 * 1024) -> float:
    """Return a request's weight in cards. A share counts as its part of `card_mb`; 16 CPUs as one card."""
    if not request.gpus:
        return request.nodes * request.cpus / _CPUS_PER_CARD
    if request.vram_mb and not request.exclusive and request.vram_mb < card_mb:
        return request.nodes * request.gpus * request.vram_mb / card_mb
    return request.nodes * request.gpus * (request.gpu_fraction or 1)


class UsageMeter:
    """Tracks fair-share usage as jobs start and stop in simulated time."""

    def __init__(self, usage: Mapping[str, float], now: float, half_life_s: float) -> None:
        self._half_life_s = half_life_s
        self._meters = {user: (used, now, 0.0) for user, used in usage.items()}

    def start(self, job: Job, now: float) -> None:
        self._change(job.user, cards_held(job.request), now)

    def stop(self, job: Job, now: float) -> None:
        self._change(job.user, -cards_held(job.request), now)

    def read(self, users: Iterable[str], now: float) -> dict[str, float]:
        return {user: self._used(user, now) for user in users}

    def _used(self, user: str, now: float) -> float:
        used, since_s, cards = self._meters.get(user, (0.0, now, 0.0))
        return accrue_usage(used, now - since_s, cards, self._half_life_s)

    def _change(self, user: str, cards: float, now: float) -> None:
        held = self._meters[user][2] if user in self._meters else 0.0
        self._meters[user] = (self._used(user, now), now, max(held + cards, 0.0))
