"""The first page: what is free, what is running, when mine starts, and what needs attention."""

from collections import Counter
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.html import format_html_join

from fleet.accounts.auth import person
from fleet.accounts.models import User
from fleet.cluster import alerts, intervals
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView, once_per_view
from fleet.dashboard import availability
from fleet.dashboard.availability import Access, Mark, Reader, Room
from fleet.dashboard.node_filters import NodeFilter, types_of
from fleet.dashboard.views.filters import Window
from fleet.dashboard.views.live import render_live
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE
from fleet.serializers import job_serializer
from gpufleet.states import JobState

JOBS_SHOWN = 5
NODES_SHOWN = 24
TILES_SHOWN = 240
# A fleet with more nodes than this, or a node with more cards, opens in the dense view.
FEW_NODES, FEW_CARDS = 12, 4


def fleet(request: HttpRequest) -> HttpResponse:
    user, views, filters = person(request), load_fleet(), NodeFilter.of(request)
    is_big = len(views) > FEW_NODES or any(len(view.cards) > FEW_CARDS for view in views)
    is_dense = {"dense": True, "detailed": False}.get(request.GET.get("view", ""), is_big)
    found = filters.found(views, reader := Reader(user, views))
    nodes = Window.of(request, "nodes", found, TILES_SHOWN if is_dense else NODES_SHOWN)
    context = {
        "node_count": len(views),
        "found_count": len(found),
        "nodes": nodes,
        "is_dense": is_dense,
        "tiles": [_tile(view, reader) for view in nodes.rows] if is_dense else [],
        "panels": [] if is_dense else _panels(nodes.rows, reader),
        "marks": list(Mark),
        "filters": filters,
        "menus": filters.menus(views) if is_big or is_dense or filters.narrows else [],
        **Room(*map(sum, zip(*map(reader.room, views), strict=True)))._asdict(),
        "concerns": alerts.for_person(user, views),
        **_queue(user),
    }
    return render_live(request, "fleet", context)


def node_window(request: HttpRequest, views: list[NodeView]) -> Window:
    """Return one page of the nodes that the filters in the address find."""
    found = NodeFilter.of(request).found(views, Reader(person(request), views))
    return Window.of(request, "nodes", found, NODES_SHOWN)


def _queue(user: User) -> dict[str, Any]:
    """Return the first running and queued jobs, the reader's own before others', and their next start."""
    by_rank = Job.objects.order_by("-priority", "pk").values_list("pk", flat=True)
    first = {}
    for state in (JobState.QUEUED, JobState.RUNNING):
        mine = list(by_rank.filter(owner=user, state=state)[: 2 * JOBS_SHOWN])
        first[state] = list(dict.fromkeys([*mine, *by_rank.filter(state=state)[:JOBS_SHOWN]]))
    jobs = {
        job.id: job for job in job_serializer.show_rows([pk for ids in first.values() for pk in ids], user)
    }
    waiting = [jobs[pk] for pk in first[JobState.QUEUED] if jobs[pk].owner == user.username]
    starts = [job for job in waiting if job.eta.start_p50_s is not None]
    counts = {state.value: Job.objects.filter(state=state).count() for state in ACTIVE}
    return {
        "counts": counts,
        "queue": [
            (state.value, counts[state], [jobs[pk] for pk in ids[:JOBS_SHOWN]])
            for state, ids in first.items()
            if ids
        ],
        "my_next": min(starts, key=lambda job: job.eta.start_p50_s or 0, default=None),
        "i_am_waiting": bool(waiting),
    }


def _panels(views: list[NodeView], reader: Reader) -> list[tuple[NodeView, str, str]]:
    """List each node with its latest reading, its cards as drawn, and why it is closed to the reader."""
    access = {view.node.pk: reader.access(view) for view in views}
    if intervals.is_large():
        views = load_fleet(fresh=True, pk=list(access))
    return [(view, _cards_drawn(view, access[view.node.pk]), access[view.node.pk].closed) for view in views]


def _cards_drawn(view: NodeView, access: Access) -> str:
    drawn, look = _drawings(view), ("cards", access._replace(mine=None))
    if look not in drawn:
        cards = [
            (card, not access.is_open(card), dict(access.notes).get(card.gpu.index)) for card in view.cards
        ]
        drawn[look] = render_to_string("dashboard/_cards.html", {"view": view, "cards": cards})
    return drawn[look]


def _tile(view: NodeView, reader: Reader) -> str:
    """Draw a node for the dense view. Readers to whom it looks the same share one drawing."""
    drawn, access = _drawings(view), reader.access(view)
    if (look := ("tile", access)) not in drawn:
        marks = [(card, availability.mark_of(view, card, access)) for card in view.cards]
        cells = ((mark.css, availability.in_words(card, mark, access), mark.sign) for card, mark in marks)
        counts = Counter(mark.words.lower() for _, mark in marks)
        context = {
            "view": view,
            "closed": access.closed,
            "notes": list(dict.fromkeys(note for _, note in access.notes))[:2],
            "room": reader.room(view),
            "types": ", ".join(
                name.removeprefix("NVIDIA ").removeprefix("GeForce ") for name in types_of(view)
            ),
            "cells": format_html_join("", '<i class="{}" title="{}">{}</i>', cells),
            "summary": ", ".join(f"{number} {words}" for words, number in counts.items()),
        }
        drawn[look] = render_to_string("dashboard/_node_tile.html", context)
    return drawn[look]


@once_per_view
def _drawings(view: NodeView) -> dict[object, str]:
    """Keep what has been drawn of a node until it changes or reports."""
    return {}
