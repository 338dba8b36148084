"""Starting an attempt: giving a queued job its launches."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from django.conf import settings
from django.utils import timezone

import scheduler
from fleet.cluster import gpu_accounting, reservations
from fleet.cluster.node_state import CardView, NodeView
from fleet.core import sql
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.jobs.models import Attempt, Decision, Job, Launch
from fleet.lifecycle.jobs import QUEUED, RUNNING, record
from fleet.messaging import publisher
from gpufleet import wire

PORTS_TRIED = 16


class Placed(NamedTuple):
    job_id: int
    placement: dict[str, Any]
    quote: scheduler.Estimate | None


def start(
    placed: Placed, parts: Sequence[tuple[NodeView, scheduler.Allocation]], is_test: bool = False
) -> bool:
    """Give a queued job an attempt, with a launch for each of `parts`. False if the plan is out of date."""
    with exclusive():
        if not all(reservations.still_fits(view, allocation, is_test) for view, allocation in parts):
            return False
        cards = [reservations.cards_of(view)[use.index] for view, part in parts for use in part.cards]
        if not (attempt := _new_attempt(placed, parts[0][0], cards)):
            return False
        for rank, (view, allocation) in enumerate(parts):
            _launch(view, allocation, attempt, rank=rank)
        if cards:
            held = gpu_accounting.cards_in(card.reservations[-1] for card in cards)
            sql.update(Attempt, {"pk": attempt.pk}, cards=held)
    return True


def start_base_launch(
    first: Placed, view: NodeView, allocation: scheduler.Allocation, base_key: str, caps_ram: bool
) -> Launch | None:
    """Start a base launch, and attach its first job. Only the attached launches have leases."""
    with exclusive():
        still_queued = Job.objects.filter(pk=first.job_id, state=QUEUED, paused=False)
        if not (reservations.still_fits(view, allocation) and still_queued.exists()):
            return None
        base_launch = _launch(view, allocation, None, base_key=base_key, caps_ram=caps_ram)
        attach(first, view, base_launch)
    return base_launch


def attach(placed: Placed, view: NodeView, base_launch: Launch) -> bool:
    """Give a queued adapter job an attempt that runs on `base_launch`."""
    with exclusive():
        still_open = Launch.objects.holding().filter(pk=base_launch.pk, stop_reason="")
        if not (view.has_slot and still_open.exists()):
            return False
        cards = [card for card in view.cards if any(r.launch_id == base_launch.pk for r in card.reservations)]
        if not (attempt := _new_attempt(placed, view, cards)):
            return False
        _launch(view, scheduler.Allocation(view.node.name), attempt, base_launch=base_launch)
        gpu_accounting.split_base_reservation(base_launch)
        attached_launches = base_launch.attached_launches.holding()
        count = attached_launches.count()
        Attempt.objects.filter(launches__in=attached_launches, sharers__lt=count).update(sharers=count)
    return True


def add_node(attempt: Attempt, view: NodeView, allocation: scheduler.Allocation) -> bool:
    """Give a running elastic attempt one more node."""
    with exclusive():
        leads = attempt.launches.holding().filter(rank=0, stop_reason="").exists()
        if not (leads and reservations.still_fits(view, allocation)):
            return False
        _launch(view, allocation, attempt, rank=attempt.launches.count())
        record(attempt.job_id, "placed", f"{view.node} joins it, in place of a node that it lost.")
    return True


def _new_attempt(placed: Placed, first: NodeView, cards: Sequence[CardView]) -> Attempt | None:
    job_id, placement, quote = placed
    if not sql.update(Job, {"pk": job_id, "state": QUEUED, "paused": False}, state=RUNNING, wait={}):
        return None
    [job] = sql.select(Job, pk=job_id)
    slowest = min(cards, key=lambda card: card.speed, default=None)
    attempt = Attempt(
        job=job,
        number=max(sql.column(Attempt, "number", job=job_id), default=0) + 1,
        request=job.request,
        waited_s=max(0, (timezone.now() - job.queued_at).total_seconds()),
        master_port=_free_port(job, first),
        card_type=slowest.gpu.type if slowest else "",
        speed=slowest.speed if slowest else None,
        simulated=any(card.gpu.simulated for card in cards),
        quoted_p50_s=quote.p50_s if quote else None,
        quoted_p90_s=quote.p90_s if quote else None,
    )
    sql.insert(attempt)
    sql.insert(Decision(attempt=attempt, placement=placement))
    record(job_id, "placed", placement["summary"])
    return attempt


def _launch(
    view: NodeView, allocation: scheduler.Allocation, attempt: Attempt | None, **fields: Any
) -> Launch:
    launch = Launch(node=view.node, cpus=allocation.cpus, ram_mb=allocation.ram_mb, **fields)
    if attempt and attempt.job.has_retries_left:
        launch.lease_s = settings.LEASE_S
    sql.insert(launch)
    if attempt:
        sql.insert(Launch.attempts.through(launch_id=launch.pk, attempt_id=attempt.pk))
        launch.own_attempt = attempt
    reservations.book(view, launch, allocation)
    invalidation.touch(view.node.pk)
    publisher.send(wire.LAUNCH_TASK, launch)
    return launch


def _free_port(job: Job, first: NodeView) -> int:
    """Choose a port that is free on the first node; for a gang on all, as nodes may share a machine."""
    job_id, ports, is_gang = job.pk, settings.GANG_PORTS, job.request["nodes"] > 1
    here = {launch.attempt.master_port for launch in first.launches if not launch.base_key}
    in_turn = (ports[(job_id + step) % len(ports)] for step in range(len(ports)))
    free = list(islice((port for port in in_turn if port not in here), PORTS_TRIED))
    elsewhere = sql.column(Attempt, "master_port", state=RUNNING, master_port=free) if is_gang else []
    return int(min(free, key=elsewhere.count, default=ports[job_id % len(ports)]))
