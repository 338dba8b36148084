"""Starting the jobs that test nodes.

They go ahead of the queue, and also onto nodes and cards that are cordoned or in quarantine. They take only
free room, and a node has one at a time, as two would spoil each other's figures.
"""

from dataclasses import replace
from functools import cache

import scheduler
from fleet import lifecycle
from fleet.cluster import reservations, to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView
from fleet.core.locking import exclusive
from fleet.jobs.kind import KINDS, kind_named
from fleet.jobs.models import Job
from fleet.lifecycle import edits, retry_policy
from fleet.planning import snapshots
from gpufleet.states import JobState
from scheduler.explain.format import describe_place

_ADVICE = "A test also runs on a cordoned node, so a cordon keeps other jobs from taking the room."


@cache
def _kinds() -> list[str]:
    return [name for name in KINDS if kind_named(name).tests_nodes]


def active(*states: JobState) -> list[Job]:
    """List the tests that are in one of these states, in the order in which they start."""
    found = Job.objects.filter(state__in=states, kind__in=_kinds()).select_related("owner")
    return [job for job in found.order_by("-priority", "pk") if job.handler.tests_nodes]


def start_those_due(fleet: list[NodeView], now_s: float) -> dict[int, str]:
    """Start each queued test that has room. Return, by job, why the others wait."""
    by_name, seen = {view.node.name.lower(): view for view in fleet}, snapshots.shared().last_event
    under_test = {
        view.node.name: launch.job.pk
        for view in fleet
        for launch in view.launches
        if launch.job.handler.tests_nodes
    }
    waits = {}
    for job in [job for job in active(JobState.QUEUED) if not job.paused]:
        names = job.handler.targets(job.parsed).nodes
        views = [by_name[name.lower()] for name in names if name.lower() in by_name]
        if len(views) < len(names):
            lifecycle.refuse(job.pk, "A node that it was to test has been retired or renamed.")
        elif why := _obstacle(views, under_test) or _try(job, views, fleet, now_s, seen):
            waits[job.pk] = why
        else:
            under_test |= {view.node.name: job.pk for view in views}
    return waits


def explained(snapshot: scheduler.Snapshot, waits: dict[int, str]) -> scheduler.Snapshot:
    """Give the tests in a snapshot, which are held there, their reasons for waiting."""
    queued = (replace(job, held=waits[int(job.id)]) if job.id in waits else job for job in snapshot.queued)
    return replace(snapshot, queued=tuple(queued)) if waits else snapshot


def _obstacle(views: list[NodeView], under_test: dict[str, int]) -> str:
    for view in views:
        if why := reservations.why_untestable(view):
            return f"It waits for {view.node}: {why}."
        if other := under_test.get(view.node.name):
            return f"It waits for job {other}, which is testing {view.node}."
    return ""


def _try(job: Job, views: list[NodeView], fleet: list[NodeView], now_s: float, seen: int) -> str:
    """Start a test on as many of its cards as are free. If it can't start, say why."""
    chosen = job.handler.targets(job.parsed).cards
    queued = to_scheduler.job_of(job, to_scheduler.work_of(job))
    queued = replace(queued, avoid=retry_policy.avoided(job.avoid, now_s))
    snapshot = _of_nodes(views, chosen, fleet, now_s, job.parsed.project)
    least = queued.request.gpus
    unused = sum(not (card.reservations or card.problem) for card in views[0].cards) if chosen is None else 0
    for gpus in range(max(least, unused), least - 1, -1):
        asking = replace(queued, request=replace(queued.request, gpus=gpus, cpus=_cpus_for(gpus, views)))
        plan = scheduler.plan(replace(snapshot, queued=(*snapshot.queued, asking)), now_s, explain=[job.pk])
        if start := next((one for one in plan.starts if one.job_id == job.pk), None):
            started = _start(job, start, snapshot, views, chosen is None, seen)
            return "" if started else "It starts in a moment."
    return f"{plan.waits[0].explanation.summary} {_ADVICE}"


def _cpus_for(gpus: int, views: list[NodeView]) -> float:
    """Return two CPUs for each card if those are free, and at least one, as all cards are tested at once."""
    total = min(view.cpus or 1 for view in views)
    free = min((view.cpus or 1) - view.reserved_cpus for view in views)
    return max(min(max(1, gpus), total), min(2 * max(1, gpus), int(free)))


def _of_nodes(
    views: list[NodeView], chosen: frozenset[int] | None, fleet: list[NodeView], now_s: float, project: str
) -> scheduler.Snapshot:
    """Take a snapshot of these nodes alone, as if they were in service, with their jobs and bookings."""
    whole, names = snapshots.shared().of_running(fleet, now_s, project), {view.node.name for view in views}
    booked = snapshots.shared().booked().values()
    bookings = [one for one in booked if any(part.node in names for part in one.allocations)]
    return scheduler.Snapshot(
        nodes=tuple(_as_if_in_service(view, chosen) for view in views),
        running=tuple(run for run in whole.running if any(part.node in names for part in run.allocations)),
        queued=tuple(replace(one.job, held="It is booked.") for one in bookings),
        bookings=tuple(bookings),
        loans=tuple(loan for loan in whole.loans if loan.node in names),
        settings=replace(whole.settings, preemption=False, reservations=0),
    )


def _as_if_in_service(view: NodeView, chosen: frozenset[int] | None) -> scheduler.Node:
    [node], cards = to_scheduler.nodes_of([view]), reservations.cards_of(view)

    def why_not(index: int) -> str:
        return cards[index].problem if chosen is None or index in chosen else "not among those to test"

    usable = (replace(card, unavailable=why_not(card.index)) for card in node.cards)
    return replace(node, unavailable="", cards=tuple(usable))


def _start(
    job: Job,
    start: scheduler.Start,
    snapshot: scheduler.Snapshot,
    views: list[NodeView],
    wants_all: bool,
    seen: int,
) -> bool:
    placement = to_scheduler.placement_of(start.explanation, to_scheduler.simulated_cards(snapshot.nodes))
    placement.summary = f"Placed on {describe_place(start.allocations)}: a test goes ahead of the queue."
    placed = lifecycle.Placed(job.pk, placement.model_dump(), None)
    with exclusive():
        by_node = {view.node.name: view for view in load_fleet(pk=[view.node.pk for view in views])}
        if edits.any_since(seen) or any(part.node not in by_node for part in start.allocations):
            return False
        if not lifecycle.start(placed, [(by_node[part.node], part) for part in start.allocations], True):
            return False
        taken = {use.index for part in start.allocations for use in part.cards}
        if left := wants_all and sorted({card.gpu.index for card in views[0].cards} - taken):
            which = f"card{'s' * (len(left) > 1)} {', '.join(map(str, left))}"
            remedy = "To wait for a card, name it with --gpu."
            lifecycle.record(
                job.pk, "notice", f"It leaves out what is in use or unhealthy: {which}. {remedy}"
            )
    return True
