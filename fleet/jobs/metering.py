"""Adding up how busy each attempt keeps its cards, from the readings as they come."""

from collections import defaultdict
from statistics import fmean

from django.conf import settings
from django.db.models import F
from django.db.models.functions import Coalesce
from django.utils import timezone

from fleet.inventory.models import Node
from fleet.jobs.models import Attempt, Reservation
from gpufleet import wire
from gpufleet.states import JobState, LaunchState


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
