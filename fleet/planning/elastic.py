"""Jobs that carry on without some of their nodes: letting those go, and finding replacements."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from django.utils import timezone

import scheduler
from fleet import lifecycle
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView, once_per_view
from fleet.core.locking import exclusive
from fleet.jobs.models import Attempt
from gpufleet.states import JobState, LaunchState

# A node that a job lost is offered to it again after this long, and twice as long each further time.
FIRST_PAUSE = timedelta(seconds=30)


def lost_nodes(metrics: dict[str, Any]) -> list[int]:
    return _listed(metrics, "lost_nodes")


def _listed(metrics: dict[str, Any], key: str) -> list[int]:
    return list(metrics.get("parallel", {}).get(key, []))


def give_up_lost_nodes(attempt: Attempt) -> None:
    """Abandon the launches that their peers have shut out, whose work can no longer reach the model."""
    hung = _listed(attempt.metrics, "hung_nodes")
    lost = lost_nodes(attempt.metrics) if attempt.job.parsed.min_nodes else hung
    for launch in attempt.launches.holding().filter(rank__in=lost, rank__gt=0, stop_reason=""):
        detail = "Its peers lost touch with it, and go on without it."
        if launch.rank in hung:
            detail = "It hung, and its peers go on without it. Its stack is in the job's log."
        lifecycle.abandon(launch, detail)


def short_of_nodes(fleet: list[NodeView]) -> list[Attempt]:
    """Find the elastic attempts that train on fewer nodes than they asked for."""
    if not (led := [pk for view in fleet for pk in _led_from(view)]):
        return []
    running = Attempt.objects.filter(pk__in=led, state=JobState.RUNNING)
    return [
        attempt
        for attempt in running.filter(metrics__has_key="parallel").prefetch_related("launches__node")
        if (ranks := _serving(attempt)) and 0 in ranks and len(ranks) < _wanted(attempt)
    ]


@once_per_view
def _led_from(view: NodeView) -> list[int]:
    return [launch.attempt.pk for launch in view.launches if launch.rank == 0 and launch.job.parsed.min_nodes]


def _wanted(attempt: Attempt) -> int:
    """Count the nodes that the attempt asked for, less those that it gave back."""
    return int(attempt.request["nodes"]) - len(_listed(attempt.metrics, "released_nodes"))


def _serving(attempt: Attempt) -> list[int]:
    """List the ranks that still train: none once one has finished its work, as the others soon will."""
    released = _listed(attempt.metrics, "released_nodes")
    launches = [launch for launch in attempt.launches.all() if launch.rank not in released]
    if any(launch.has_exited and launch.exit_code == 0 for launch in launches):
        return []
    return [launch.rank for launch in launches if not (launch.has_exited or launch.stop_reason)]


def offer_replacement(
    attempt: Attempt, snapshot: scheduler.Snapshot, plan: scheduler.Plan, now_s: float
) -> bool:
    """Add a node from the room that `plan` leaves idle, unless a job as urgent waits for that room."""
    run = next((run for run in snapshot.running if run.job.id == attempt.job_id), None)
    owed = {wait.job_id for wait in plan.waits if wait.cause in ("reserved", "preempting")}
    if run is None or any(job.id in owed and job.priority >= run.job.priority for job in snapshot.queued):
        return False
    wish = replace(run.job, id=0, request=replace(run.job.request, nodes=1), avoid=_ruled_out(attempt))
    alone = replace(snapshot, queued=(wish,), settings=replace(snapshot.settings, preemption=False))
    for start in scheduler.plan(alone, now_s, []).starts:
        with exclusive():
            for view in load_fleet(name=start.allocations[0].node):
                return lifecycle.add_node(attempt, view, start.allocations[0])
    return False


def _ruled_out(attempt: Attempt) -> frozenset[str]:
    """Return the nodes that the attempt is on, has given back, or has lost too lately to try again."""
    names, ruled_out = [launch.node.name for launch in attempt.launches.all()], set()
    released = _listed(attempt.metrics, "released_nodes")
    for launch in attempt.launches.all():
        pause = FIRST_PAUSE * 2 ** min(names.count(launch.node.name) - 1, 10)
        left_lately = launch.exited_at and timezone.now() < launch.exited_at + pause
        if launch.state != LaunchState.ENDED or left_lately or launch.rank in released:
            ruled_out.add(launch.node.name)
    return frozenset(ruled_out)
