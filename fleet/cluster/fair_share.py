"""How much of the fleet each person has had lately, for fair share."""

from collections import defaultdict
from collections.abc import Iterable

import scheduler
from fleet.cluster import to_scheduler
from fleet.core import sql
from fleet.jobs.models import Attempt, Usage


def charge(attempt: Attempt) -> None:
    """Add an attempt that has just ended to its owner's usage."""
    assert attempt.ended_at
    if not (cards := scheduler.cards_held(to_scheduler.read_request(attempt.request)) / attempt.sharers):
        return
    row = sql.first(Usage, pk=attempt.job.owner_id) or sql.insert(Usage(user_id=attempt.job.owner_id))
    earlier = scheduler.accrue_usage(row.card_seconds, (attempt.ended_at - row.at).total_seconds())
    added = scheduler.accrue_usage(0, (attempt.ended_at - attempt.placed_at).total_seconds(), cards)
    sql.update(Usage, {"pk": row.pk}, card_seconds=earlier + added, at=attempt.ended_at)


def current(running: Iterable[scheduler.Running], now_s: float) -> dict[str, float]:
    """Return each person's decayed card-seconds, with those of the jobs that still run."""
    usage: dict[str, float] = defaultdict(float)
    for name, card_seconds, at in sql.values(Usage, "user__username", "card_seconds", "at"):
        usage[name] += scheduler.accrue_usage(card_seconds, now_s - at.timestamp())
    for run in running:
        cards = scheduler.cards_held(run.job.request)
        usage[run.job.user] += scheduler.accrue_usage(0, now_s - run.started_s, cards)
    return dict(usage)
