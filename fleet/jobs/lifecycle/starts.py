"""An attempt: giving a queued job its launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Max
from django.utils import timezone

import scheduler
from fleet import news
from fleet.inventory.overview import CardView, NodeView
from fleet.jobs import broker, ledger, metering
from fleet.jobs.lifecycle.jobs import QUEUED, RUNNING, record
from fleet.jobs.models import Attempt, Decision, Job, Launch, Reservation
from fleet.locking import exclusive
from gpufleet import wire


class Placed(NamedTuple):
    job_id: int
    placement: dict[str, Any]
    quote: scheduler.Estimate | None


def start(placed: Placed, parts: Sequence[tuple[NodeView, scheduler.Allocation]]) -> bool:
    """Give a queued job an attempt, with a launch for each of `parts`. False if the plan is out of date."""
    with exclusive():
        if not all(ledger.still_fits(view, allocation) for view, allocation in parts):
            return False
        cards = [ledger.cards_of(view)[use.index] for view, allocation in parts for use in allocation.cards]
        if not (attempt := _new_attempt(placed, cards)):
            return False
        for rank, (view, allocation) in enumerate(parts):
            attempt.launches.add(_launch(view, allocation, rank=rank, lease_s=_lease_s(attempt.job)))
        if cards:
            held = metering.cards_in(Reservation.objects.filter(launch__attempts=attempt))
            Attempt.objects.filter(pk=attempt.pk).update(cards=held)
    return True


def start_carrier(
    first: Placed, view: NodeView, allocation: scheduler.Allocation, base_key: str, caps_ram: bool
) -> Launch | None:
    """A launch that holds a base model, with its first rider. It needs no lease: its riders have theirs."""
    with exclusive():
        if not (
            ledger.still_fits(view, allocation)
            and Job.objects.filter(pk=first.job_id, state=QUEUED, paused=False)
        ):
            return None
        carrier = _launch(view, allocation, base_key=base_key, caps_ram=caps_ram)
        board(first, view, carrier)
    return carrier


def board(placed: Placed, view: NodeView, carrier: Launch) -> bool:
    """Give a queued adapter job an attempt that rides on `carrier`."""
    with exclusive():
        if not (view.has_slot and Launch.objects.holding().filter(pk=carrier.pk, stop_reason="").exists()):
            return False
        cards = [card for card in view.cards if any(r.launch_id == carrier.pk for r in card.reservations)]
        if not (attempt := _new_attempt(placed, cards)):
            return False
        nothing = scheduler.Allocation(view.node.name)
        attempt.launches.add(_launch(view, nothing, carrier=carrier, lease_s=_lease_s(attempt.job)))
        metering.share_out(carrier)
        riders = carrier.riders.holding()
        count = riders.count()
        Attempt.objects.filter(launches__in=riders, sharers__lt=count).update(sharers=count)
    return True


def reinforce(attempt: Attempt, view: NodeView, allocation: scheduler.Allocation) -> bool:
    """Give a running elastic attempt one more node."""
    with exclusive():
        leads = attempt.launches.holding().filter(rank=0, stop_reason="").exists()
        if not (leads and ledger.still_fits(view, allocation)):
            return False
        rank = attempt.launches.count()
        attempt.launches.add(_launch(view, allocation, rank=rank, lease_s=_lease_s(attempt.job)))
        record(attempt.job_id, "placed", f"{view.node} joins it, in place of a node that it lost.")
        news.changed("nodes")
    return True


def _new_attempt(placed: Placed, cards: Sequence[CardView]) -> Attempt | None:
    job_id, placement, quote = placed
    if not Job.objects.filter(pk=job_id, state=QUEUED, paused=False).update(state=RUNNING, wait={}):
        return None
    job = Job.objects.get(pk=job_id)
    slowest = min(cards, key=lambda card: card.speed, default=None)
    attempt = job.attempts.create(
        number=(job.attempts.aggregate(last=Max("number"))["last"] or 0) + 1,
        request=job.request,
        waited_s=max(0, (timezone.now() - job.queued_at).total_seconds()),
        master_port=_free_port(job_id),
        card_type=slowest.gpu.type if slowest else "",
        speed=slowest.speed if slowest else None,
        simulated=any(card.gpu.simulated for card in cards),
        quoted_p50_s=quote.p50_s if quote else None,
        quoted_p90_s=quote.p90_s if quote else None,
    )
    Decision.objects.create(attempt=attempt, placement=placement)
    record(job_id, "placed", placement["summary"])
    news.changed("nodes")
    return attempt


def _launch(view: NodeView, allocation: scheduler.Allocation, **fields: Any) -> Launch:
    launch = Launch.objects.create(node=view.node, cpus=allocation.cpus, ram_mb=allocation.ram_mb, **fields)
    ledger.book(view, launch, allocation)
    broker.send(wire.LAUNCH_TASK, launch)
    return launch


def _lease_s(job: Job) -> float | None:
    return settings.LEASE_S if job.has_retries_left else None


def _free_port(job_id: int) -> int:
    ports: range = settings.GANG_PORTS
    taken = set(Attempt.objects.filter(state=RUNNING).values_list("master_port", flat=True))
    in_turn = (ports[(job_id + step) % len(ports)] for step in range(len(ports)))
    return next((port for port in in_turn if port not in taken), ports[job_id % len(ports)])
