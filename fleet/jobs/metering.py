"""Adding up how much of a card each attempt holds, and how busy it keeps it."""

from collections import defaultdict
from statistics import fmean

from django.conf import settings
from django.db.models import F, QuerySet
from django.db.models.functions import Coalesce
from django.utils import timezone

from fleet.inventory.models import WHOLE_CARD_PPM, Node
from fleet.jobs.models import Attempt, Launch, Reservation
from gpufleet import wire
from gpufleet.states import JobState, LaunchState


def cards_in(held: QuerySet[Reservation]) -> float:
    return sum(one.ppm for one in held) / WHOLE_CARD_PPM


def share_out(carrier: Launch) -> None:
    """Call whenever a rider has come or gone. Those aboard split the carrier's room evenly from now on."""
    if not (cards := cards_in(carrier.reservations.all())):
        return
    now, aboard = timezone.now(), set(carrier.riders.holding().values_list("attempts", flat=True))
    for attempt in Attempt.objects.filter(launches__carrier=carrier, state=JobState.RUNNING):
        Attempt.objects.filter(pk=attempt.pk).update(
            earlier_card_s=attempt.card_seconds(now),
            cards_since=now,
            cards=cards / len(aboard) if attempt.pk in aboard else 0,
        )


def record(node: Node, reading: wire.HostReading) -> None:
    """Call before the reading is stored. It stands for the time since the one before."""
    busy = {
        card.uuid: card.utilization_pct for card in reading.cards or () if card.utilization_pct is not None
    }
    if not (busy and node.last_seen_at):
        return
    span_s = min(max(0, (timezone.now() - node.last_seen_at).total_seconds()), settings.OFFLINE_AFTER_S)
    held = Reservation.objects.filter(
        launch__node=node, launch__state=LaunchState.RUNNING, gpu__uuid__in=busy
    )
    shares: dict[int, list[float]] = defaultdict(list)
    for attempt, uuid in held.values_list(
        Coalesce("launch__attempts", "launch__riders__attempts"), "gpu__uuid"
    ):
        shares[attempt].append(min(1, max(0, busy[uuid] / 100)))
    for attempt, found in shares.items():
        Attempt.objects.filter(pk=attempt, state=JobState.RUNNING).update(
            read_s=F("read_s") + span_s, busy_s=F("busy_s") + span_s * fmean(found)
        )
