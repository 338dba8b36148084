"""Adding up how much of a card each attempt holds, and how busy it keeps it."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any
from uuid import UUID

from django.utils import timezone

from fleet.core import sql
from fleet.inventory.models import WHOLE_CARD_PPM
from fleet.jobs.models import Attempt, Launch, Reservation
from gpufleet import wire
from gpufleet.states import JobState, LaunchState


def cards_in(held: Iterable[Reservation]) -> float:
    return sum(one.ppm for one in held) / WHOLE_CARD_PPM


def split_base_reservation(base_launch: Launch) -> None:
    """Split a base launch's cards evenly among its attempts from now on. Call when one comes or goes."""
    if not (cards := cards_in(base_launch.reservations.all())):
        return
    now = timezone.now()
    sharers = set(base_launch.attached_launches.holding().values_list("attempts", flat=True))
    for attempt in Attempt.objects.filter(launches__base_launch=base_launch, state=JobState.RUNNING):
        Attempt.objects.filter(pk=attempt.pk).update(
            earlier_card_s=attempt.card_seconds(now),
            cards_since=now,
            cards=cards / len(sharers) if attempt.pk in sharers else 0,
        )


def busyness(reading: wire.HostReading, launches: list[Launch], span_s: float) -> dict[UUID, dict[str, Any]]:
    """Return, by running launch on cards, what a reading of `span_s` adds to its attempts."""
    busy = {one.uuid: one.utilization_pct for one in reading.cards or () if one.utilization_pct is not None}
    running = [launch.pk for launch in launches if launch.state == LaunchState.RUNNING]
    if not (busy and running and span_s):
        return {}
    shares: dict[UUID, list[float]] = defaultdict(list)
    for launch_id, uuid in sql.values(Reservation, "launch", "gpu__uuid", launch=running):
        if uuid in busy:
            shares[launch_id].append(min(1, max(0, busy[uuid] / 100)))
    return {
        pk: {"read_s": sql.Plus(span_s), "busy_s": sql.Plus(span_s * fmean(found))}
        for pk, found in shares.items()
    }
