"""The pages that show, operate and add nodes."""

import shlex
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from fleet.accounts.auth import admin, person
from fleet.api.nodes import CardChoice, Cordon, Drain, node_named
from fleet.cluster import alerts
from fleet.cluster.node_cache import load_node
from fleet.dashboard.views.filters import errors_as_messages
from fleet.dashboard.views.live import render_live
from fleet.inventory import enrolment, history
from fleet.inventory.models import Node
from fleet.lifecycle import node_actions
from fleet.serializers import job_serializer
from gpufleet.connection import is_loopback

SPANS_S = {"15 min": 900, "3 h": 3 * 3600, "24 h": 86400, "7 d": 7 * 86400, "90 d": 90 * 86400}
_PLAIN_OPERATIONS = {
    "revoke": node_actions.revoke,
    "declare-dead": node_actions.declare_dead,
    "retire": node_actions.retire,
    "remove-lost-cards": node_actions.remove_lost_cards,
}


def node(request: HttpRequest, name: str) -> HttpResponse:
    row = node_named(name)
    view = load_node(row)
    latest = row.launches.of_jobs().order_by("-placed_at").values_list("attempts__job", flat=True)[:15]
    job_ids = [] if request.GET.get("part") == "live" else sorted(set(latest), reverse=True)
    context = {
        "view": view,
        "node": row,
        "concerns": alerts.concerns([view]),
        "jobs": job_serializer.show_rows(job_ids, person(request)),
        "events": row.events.order_by("-pk")[:15],
        "spans": SPANS_S,
        "has_lost_cards": any(card.gpu.missing for card in view.cards),
    }
    return render_live(request, "node", context, parts=("live", "past"))


def node_history(request: HttpRequest, name: str) -> HttpResponse:
    """Return the latest reading as JSON, with the samples of the last `?span=` seconds if given."""
    view = load_node(node_named(name))
    answer: dict[str, Any] = {
        "cards": [
            {"uuid": card.gpu.uuid, "index": card.gpu.index, "simulated": card.gpu.simulated}
            for card in view.cards
        ],
        "latest": view.reading
        and view.node.last_seen_at
        and [view.node.last_seen_at.timestamp(), history.series_of(view.reading)],
    }
    if span_s := {str(span_s): span_s for span_s in SPANS_S.values()}.get(request.GET.get("span", "")):
        answer["period_s"], answer["samples"] = history.read(view.node, span_s)
    return JsonResponse(answer)


@require_POST
def operate(request: HttpRequest, name: str) -> HttpResponse:
    """Cordon, drain or otherwise change a node, as the form's `action` says."""
    user, row, form = admin(request), node_named(name), request.POST
    card, reason = {"gpu": form.get("gpu") or None}, {"reason": form.get("reason", "")}
    with errors_as_messages(request):
        match form.get("action", ""):
            case "cordon":
                cordon = Cordon.model_validate(card | reason)
                node_actions.cordon(row, user, cordon.reason, cordon.gpu)
            case "uncordon":
                node_actions.uncordon(row, user, CardChoice.model_validate(card).gpu)
            case "drain":
                drain = Drain.model_validate(reason | {"deadline": form.get("deadline", "")})
                node_actions.drain(row, user, drain.reason, drain.deadline)
            case action if action in _PLAIN_OPERATIONS:
                _PLAIN_OPERATIONS[action](row, user)
    return redirect(row)


@never_cache
def add_node(request: HttpRequest) -> HttpResponse:
    """Show how to add a node. A POST issues a join token, and shows the command that uses it."""
    user = admin(request)
    waiting = Node.objects.filter(credential_digest="", retired_at=None)
    context: dict[str, Any] = {
        "page": "add-node",
        "waiting": waiting,
        "loopback": is_loopback(request.get_host().rsplit(":", 1)[0].strip("[]")),
    }
    if request.method == "POST":
        url = request.build_absolute_uri("/").rstrip("/")
        words = ["gpufleet", "worker", "--server", url, "--token", enrolment.issue_join_token(user).token]
        if chosen := next((node for node in waiting if node.name == request.POST.get("name")), None):
            words += ["--name", chosen.name]
        context["command"] = shlex.join(words)
    return render(request, "dashboard/add_node.html", context)
