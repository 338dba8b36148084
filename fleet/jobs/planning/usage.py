"""How much of the fleet each person has had lately, for fair share."""

from collections import defaultdict
from collections.abc import Iterable

import scheduler
from fleet.jobs.models import Attempt, Usage
from fleet.jobs.planning import terms


def charge(attempt: Attempt) -> None:
    """Add an attempt that has just ended to its owner's usage."""
    assert attempt.ended_at
    row, _ = Usage.objects.get_or_create(user_id=attempt.job.owner_id)
    held_s = (attempt.ended_at - attempt.placed_at).total_seconds()
    earlier = scheduler.accrue_usage(row.card_seconds, (attempt.ended_at - row.at).total_seconds())
    row.card_seconds = earlier + scheduler.accrue_usage(
        0, held_s, scheduler.cards_held(terms.read_request(attempt.request)) / attempt.sharers
    )
    row.at = attempt.ended_at
    row.save()


def current(running: Iterable[scheduler.Running], now_s: float) -> dict[str, float]:
    usage: dict[str, float] = defaultdict(float)
    for name, card_seconds, at in Usage.objects.values_list("user__username", "card_seconds", "at"):
        usage[name] += scheduler.accrue_usage(card_seconds, now_s - at.timestamp())
    for run in running:
        usage[run.job.user] += scheduler.accrue_usage(
            0, now_s - run.started_s, scheduler.cards_held(run.job.request)
        )
    return dict(usage)
