"""Correcting the speeds of card types, from runs of the same work on different ones."""

import scheduler
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import CardSpeed
from fleet.planning import snapshots


def learn() -> None:
    history = snapshots.shared().history
    history.catch_up()
    known = {scheduler.canonical_type(row.type): row for row in CardSpeed.objects.all()}
    priors = {card_type: speed for card_type, row in known.items() if (speed := row.speed or row.tested)}
    for card_type, found in scheduler.refine_speeds(history.runs(), priors).items():
        row = known.get(card_type) or CardSpeed(type=card_type)
        if (row.measured, row.runs) != (found.speed, found.runs):
            with exclusive():
                CardSpeed.objects.update_or_create(
                    type=row.type, defaults={"measured": found.speed, "runs": found.runs}
                )
                if row.measured != found.speed:
                    invalidation.touch_all()
