"""The first page: what is free, what is running, when mine starts, and what needs attention."""

from typing import NamedTuple

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string

from fleet.accounts.auth import person
from fleet.cluster import alerts, intervals
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView, once_per_view
from fleet.dashboard.views.filters import Window
from fleet.dashboard.views.live import render_live
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE
from fleet.serializers import job_serializer
from gpufleet.states import JobState, NodeState

JOBS_SHOWN = 8
NODES_SHOWN = 24


class _Room(NamedTuple):
    cards: int = 0
    simulated: int = 0
    free_cards: int = 0
    free_mb: int = 0
    online: int = 0


def fleet(request: HttpRequest) -> HttpResponse:
    user, views = person(request), load_fleet()
    by_rank = Job.objects.order_by("-priority", "pk").values_list("pk", flat=True)
    mine = list(by_rank.filter(owner=user, state=JobState.QUEUED)[:JOBS_SHOWN])
    first = list(by_rank.filter(state=JobState.RUNNING)[:JOBS_SHOWN])
    first += by_rank.filter(state=JobState.QUEUED)[: JOBS_SHOWN - len(first)]
    jobs = job_serializer.show_rows(first + mine, user)
    starts = [job for job in jobs[len(first) :] if job.eta.start_p50_s is not None]
    nodes = node_window(request, views)
    shown = (
        load_fleet(fresh=True, pk=[view.node.pk for view in nodes.rows])
        if intervals.is_large()
        else nodes.rows
    )
    context = {
        "node_count": len(views),
        "nodes": nodes,
        "panels": [(view, _cards_drawn(view)) for view in shown],
        "is_large": len(views) > NODES_SHOWN,
        **_Room(*map(sum, zip(*map(_room, views), strict=True)))._asdict(),
        "counts": {state.value: Job.objects.filter(state=state).count() for state in ACTIVE},
        "my_next": min(starts, key=lambda job: job.eta.start_p50_s or 0, default=None),
        "i_am_waiting": bool(mine),
        "concerns": alerts.of_server() + alerts.concerns(views),
        "jobs": jobs[: len(first)],
    }
    return render_live(request, "fleet", context)


def node_window(request: HttpRequest, views: list[NodeView]) -> Window:
    """One page of the nodes that `?node=` finds. The word `free` finds those with a free card."""
    words = request.GET.get("node", "").lower().split()
    found = [view for view in views if all(word in _found_by(view) for word in words)] if words else views
    return Window.of(request, "nodes", found, NODES_SHOWN)


@once_per_view
def _found_by(view: NodeView) -> str:
    labels = (f"{key}={value}" for key, value in view.node.labels.items())
    free = "free" if _room(view).free_cards else ""
    return " ".join(
        [view.node.name, view.state, free, *labels, *(card.gpu.type for card in view.cards)]
    ).lower()


@once_per_view
def _room(view: NodeView) -> _Room:
    serving = [card for card in view.cards if view.state == NodeState.ONLINE and not card.unavailable]
    return _Room(
        cards=len(view.cards),
        simulated=sum(card.gpu.simulated for card in view.cards),
        free_cards=sum(
            not card.reservations and (card.foreign_mb or 0) <= alerts.FOREIGN_FROM_MB for card in serving
        ),
        free_mb=sum(card.free_mb or 0 for card in serving),
        online=view.node.online,
    )


@once_per_view
def _cards_drawn(view: NodeView) -> str:
    """They look the same to everyone."""
    return render_to_string("dashboard/_cards.html", {"view": view})
