"""The pages that list, show, operate and add nodes."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, JsonResponse, QueryDict
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST
from pydantic import ValidationError

import gpufleet
from fleet.accounts.auth import admin, member, person
from fleet.accounts.models import User
from fleet.api.nodes import Cordon, Drain, Uncordon
from fleet.cluster import alerts
from fleet.cluster.node_cache import load_fleet, load_node
from fleet.core.locking import exclusive
from fleet.dashboard.node_forms import (
    CordonForm,
    DrainForm,
    ManyForm,
    SettingsForm,
    keep_refused,
    take_refused,
)
from fleet.dashboard.views import diagnostics
from fleet.dashboard.views.filters import Window, errors_as_messages
from fleet.dashboard.views.live import render_live
from fleet.inventory import card_settings, enrolment, history, selection, upgrades, versions
from fleet.inventory.models import Gpu, Node
from fleet.inventory.selection import node_named
from fleet.lifecycle import node_actions
from fleet.serializers import job_serializer
from gpufleet.connection import is_loopback
from gpufleet.errors import UserError
from gpufleet.install_command import install_command
from gpufleet.inventory.changes import NodeSelection

NODES_LISTED, OUTCOMES_SHOWN = 500, 8
_OWNERS_ACTIONS, _WITH_FIELDS = ("cordon", "uncordon", "set"), ("cordon", "drain", "set")
SPANS_S = {"15 min": 900, "3 h": 3 * 3600, "24 h": 86400, "7 d": 7 * 86400, "90 d": 90 * 86400}
_PLAIN_OPERATIONS: dict[str, Callable[[Node, User], str]] = {
    "revoke": node_actions.revoke,
    "declare-dead": node_actions.declare_dead,
    "retire": node_actions.retire,
    "remove-lost-cards": node_actions.remove_lost_cards,
    "upgrade": partial(upgrades.request, reinstall=True),
    "cancel-upgrade": upgrades.cancel,
}


def node(request: HttpRequest, name: str) -> HttpResponse:
    row, user = node_named(name), person(request)
    view = load_node(row)
    if request.GET.get("part") == "tests":
        return render_live(request, "node", {"node": row, **diagnostics.results_of(view)}, parts=("tests",))
    latest = row.launches.of_jobs().order_by("-placed_at").values_list("attempts__job", flat=True)[:15]
    job_ids = [] if request.GET.get("part") == "live" else sorted(set(latest), reverse=True)
    cordoned = [card.gpu for card in view.cards if card.gpu.cordon_reason]
    out: list[Node | Gpu] = [*cordoned, *[row] * bool(row.cordon_reason or row.quarantine_reason)]
    context = {
        "view": view,
        "node": row,
        "concerns": alerts.concerns([view]),
        "jobs": job_serializer.show_rows(job_ids, user),
        "events": row.events.order_by("-pk")[:15],
        "spans": SPANS_S,
        "has_lost_cards": any(card.gpu.missing for card in view.cards),
        "cordoned_cards": cordoned,
        "lifts_one_by_one": len(out) > 1,
        "lifts_all": user.is_superuser
        or (not row.quarantine_reason and all(one.cordoned_by_owner for one in out)),
        "may_run": row.is_run_by(user) and not row.retired_at,
        "outdated": versions.is_outdated(row),
        "version": gpufleet.__version__,
    }
    if "part" not in request.GET:
        context |= diagnostics.results_of(view) | diagnostics.choices_for(view)
    if context["may_run"] and "part" not in request.GET:
        refused, cards = take_refused(request), [card.gpu for card in view.cards]
        context["cordon"], context["drain"] = CordonForm.shown(refused, cards=cards), DrainForm.shown(refused)
        context["settings"] = SettingsForm.shown(refused, node=row, user=user, cards=cards)
        context["people"] = User.objects.filter(is_active=True).values_list("username", flat=True)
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
    user, row, action = member(request), node_named(name), request.POST.get("action", "")
    if not row.is_run_by(user) or action not in _OWNERS_ACTIONS:
        admin(request)
    try:
        messages.success(request, _operated(row, user, action, request.POST))
    except (ValidationError, UserError) as error:
        if action in _WITH_FIELDS:
            keep_refused(request, row.get_absolute_url(), error)
            return redirect(f"{row.get_absolute_url()}#{action}")
        with errors_as_messages(request):
            raise
    return redirect(row)


def _operated(row: Node, user: User, action: str, form: QueryDict) -> str:
    card, reason = {"gpu": form.get("gpu") or None}, {"reason": form.get("reason", "")}
    match action:
        case "cordon":
            cordon = Cordon.model_validate(card | reason)
            return node_actions.cordon(row, user, cordon.reason, cordon.gpu)
        case "uncordon":
            lifted = Uncordon.model_validate(card | {"cards": form.get("cards")})
            return node_actions.uncordon(row, user, lifted.gpu, lifted.cards)
        case "drain":
            drain = Drain.model_validate(reason | {"deadline": form.get("deadline", "")})
            return node_actions.drain(row, user, drain.reason, drain.deadline)
        case "set":
            asked = SettingsForm(form, node=row, user=user, cards=card_settings.cards_in_use(row)).requests()
            with exclusive():
                return (
                    " ".join(node_actions.change(row, user, one) for one in asked) or "Nothing was changed."
                )
    if action not in _PLAIN_OPERATIONS:
        raise UserError("The form named no action. Load the page again.")
    return _PLAIN_OPERATIONS[action](row, user)


def node_list(request: HttpRequest) -> HttpResponse:
    """Show every node's settings and version. A POST acts on the ticked ones."""
    if request.method == "POST":
        return _operate_many(request)
    every, label = load_fleet(), request.GET.get("label", "")
    found = every
    with errors_as_messages(request):
        found, wanted = [], selection.parsed_labels(label)
        found = [view for view in every if selection.has_labels(view.node.labels, wanted)]
    outdated = {view.node.pk for view in every if versions.is_outdated(view.node)}
    if request.GET.get("behind"):
        found = [view for view in found if view.node.pk in outdated]
    form = ManyForm.shown(take_refused(request))
    context = {
        "page": "nodes",
        "node_count": len(every),
        "nodes": Window.of(request, "nodes", found, NODES_LISTED),
        "labels": sorted({*selection.labels_in_use(), label} - {""}),
        "outdated": outdated,
        "version": gpufleet.__version__,
        "form": form,
        "action": form.data.get("action", "cordon"),
        "ticked": form.data.getlist("nodes") if form.is_bound else [],  # type: ignore[attr-defined]
    }
    return render(request, "dashboard/nodes.html", context)


def _operate_many(request: HttpRequest) -> HttpResponse:
    user, form = admin(request), ManyForm(request.POST)
    try:
        if not (names := request.POST.getlist("nodes")):
            raise UserError("Tick the nodes first.")
        said = list(node_actions.to_each(NodeSelection(nodes=names), _for_many(user, form)).values())
    except (ValidationError, UserError) as error:
        keep_refused(request, request.path, error)
        return redirect(f"{request.get_full_path()}#many")
    rest = f" And {len(said) - OUTCOMES_SHOWN} more; their pages say what changed." * (
        len(said) > OUTCOMES_SHOWN
    )
    messages.success(request, " ".join(said[:OUTCOMES_SHOWN]) + rest)
    return redirect(request.get_full_path())


def _for_many(user: User, form: ManyForm) -> Callable[[Node], str]:
    reason = {"reason": form.data.get("reason", "")}
    match form.data.get("action"):
        case "cordon":
            return partial(node_actions.cordon, by=user, reason=Cordon.model_validate(reason).reason)
        case "drain":
            drain = Drain.model_validate(reason | {"deadline": form.data.get("deadline", "")})
            return partial(node_actions.drain, by=user, reason=drain.reason, deadline_s=drain.deadline)
        case "uncordon":
            return partial(node_actions.uncordon, by=user, cards="cards" in form.data)
        case "set":
            return partial(node_actions.change, by=user, asked=form.changes())
        case "upgrade":
            return partial(upgrades.request, by=user)
        case "retire":
            return partial(node_actions.retire, by=user)
    raise UserError("Choose what to do with them.")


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
        token = enrolment.issue_join_token(user)
        name = next((node.name for node in waiting if node.name == request.POST.get("name")), "")
        context["command"] = install_command(url, token.token, token.script_sha256, name)
        words = [
            "gpufleet",
            "worker",
            "--server",
            url,
            "--token",
            token.token,
            *["--name", name] * bool(name),
        ]
        context["enrol_command"] = shlex.join(words)
    return render(request, "dashboard/add_node.html", context)
