"""How much of the fleet each person has had lately, for fair share."""

from collections import defaultdict
from collections.abc import Iterable

import scheduler
from fleet.accounts.models import User
from fleet.cluster import to_scheduler
from fleet.core import sql
from fleet.jobs.models import Attempt, Usage


def charge(attempt: Attempt) -> None:
    """Add an attempt that has just ended to its owner's usage."""
    assert attempt.ended_at
    owner_id = attempt.job.owner_id
    row = sql.first(Usage, pk=owner_id) or sql.insert(Usage(user_id=owner_id))
    held_s = (attempt.ended_at - attempt.placed_at).total_seconds()
    earlier = scheduler.accrue_usage(row.card_seconds, (attempt.ended_at - row.at).total_seconds())
    card_seconds = earlier + scheduler.accrue_usage(
        0, held_s, scheduler.cards_held(to_scheduler.read_request(attempt.request)) / attempt.sharers
    )
    sql.update(Usage, {"pk": owner_id}, card_seconds=card_seconds, at=attempt.ended_at)


def current(running: Iterable[scheduler.Running], now_s: float) -> dict[str, float]:
    usage: dict[str, float] = defaultdict(float)
    past = sql.values(Usage, "pk", "card_seconds", "at")
    names = sql.mapping(User, "pk", "username", pk=[pk for pk, *_ in past])
    for pk, card_seconds, at in past:
        usage[names[pk]] += scheduler.accrue_usage(card_seconds, now_s - at.timestamp())
    for run in running:
        usage[run.job.user] += scheduler.accrue_usage(
            0, now_s - run.started_s, scheduler.cards_held(run.job.request)
        )
    return dict(usage)
