"""The order of the queue: priority with ageing, then fair share between users."""

import math
import os
from collections.abc import Iterable, Mapping
from operator import attrgetter

from .fleet import Fleet
from .ledger import UNKNOWN_RUN_S
from .model import Job, Request, Settings

# Fair share counts a job without cards by its CPUs, this many to a card.
_CPUS_PER_CARD = 16
# A user who has had the whole fleet for this long gets half of the largest handicap.
_HALF_HANDICAP_S = float(os.environ.get("HH", 3600.0))


def accrue_usage(
    usage: float, elapsed_s: float, cards: float = 0, half_life_s: float = Settings().half_life_s
) -> float:
    """A user's usage `elapsed_s` later, having held `cards` all the while (see `cards_held`)."""
    kept = math.pow(0.5, max(elapsed_s, 0) / half_life_s)
    return usage * kept + cards * half_life_s / math.log(2) * (1 - kept)


def cards_held(request: Request, card_mb: float = 24 * 1024) -> float:
    """What a request weighs in fair share. A share counts as its part of `card_mb`; 16 CPUs as one card."""
    if not request.gpus:
        return request.nodes * request.cpus / _CPUS_PER_CARD
    if request.vram_mb and not request.exclusive and request.vram_mb < card_mb:
        return request.nodes * request.gpus * request.vram_mb / card_mb
    return request.nodes * request.gpus * (request.gpu_fraction or 1)


def ages_waited(job: Job, now: float, settings: Settings) -> int:
    """How many whole ageing periods the job has waited. From the first on, it is *overdue*."""
    waited_s = now - (job.submitted_s if job.queued_s is None else job.queued_s)
    return int(waited_s // settings.ageing_s) if waited_s >= settings.ageing_s else 0


def aged_priority(job: Job, now: float, settings: Settings) -> int:
    return job.priority + settings.ageing_points * ages_waited(job, now, settings)


def queue_order(jobs: Iterable[Job], usage: Mapping[str, float], fleet: Fleet, now: float) -> list[Job]:
    """Highest aged priority first; among equals, by submission time plus the user's handicap.

    The handicap grows with the user's past usage and with the work that they have queued up to and
    including this job. So users take turns, each user's jobs keep their order, short work goes first, and,
    as the handicap is bounded, a job is overtaken only for so long.
    """
    settings = fleet.settings
    half = max(fleet.card_count, 1) * _HALF_HANDICAP_S
    tiers: dict[int, list[Job]] = {}
    for job in sorted(jobs, key=attrgetter("submitted_s", "id")):
        tiers.setdefault(aged_priority(job, now, settings), []).append(job)
    load = dict(usage)
    ordered: list[Job] = []
    for _, tier in sorted(tiers.items(), reverse=True):
        due = []
        for job in tier:
            run_s = job.estimate.p50_s if job.estimate else job.time_limit_s or UNKNOWN_RUN_S
            mine = load[job.user] = load.get(job.user, 0.0) + cards_held(job.request) * run_s
            due.append(job.submitted_s + settings.fair_share_s * mine / (mine + half))
        ordered += [tier[at] for at in sorted(range(len(tier)), key=due.__getitem__)]
    return ordered


class UsageMeter:
    """Fair-share usage as jobs start and stop, for playing time forward."""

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
