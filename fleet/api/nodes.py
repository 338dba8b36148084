"""The routes for nodes, the inventory's import and export, and join tokens."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from ninja import Query, Router, Status
from pydantic import AfterValidator, Field

from fleet.accounts.auth import admin, member, person
from fleet.cluster import alerts
from fleet.cluster.node_cache import load_fleet, load_node
from fleet.core import blobs
from fleet.core.pagination import Paging, answers_with, responses
from fleet.inventory import enrolment, exporting, importing, selection, upgrades
from fleet.inventory.models import Node
from fleet.inventory.selection import node_named
from fleet.lifecycle import node_actions
from fleet.serializers import from_row
from fleet.serializers.node_serializer import node_as_json, show_node
from gpufleet import schemas
from gpufleet.fields import Count, Line, Seconds, Strict
from gpufleet.install_command import install_command
from gpufleet.inventory.changes import CardIndex, NodeChanges, NodeSelection

router = Router(tags=["nodes"])
_NODE = responses(schemas.Node)
_NODES = responses(schemas.NodeOutcomes)


def _is_given(reason: str) -> str:
    if not reason:
        raise ValueError("is required; say why, as everyone whose job waits will read it")
    return reason


Reason = Annotated[Line, AfterValidator(_is_given), Field(json_schema_extra={"minLength": 1})]


class NodePaging(Paging):
    limit: int = Field(1000, ge=1, le=1000)
    label: list[str] = Field([], description="KEY=value. Only the nodes that have each one that is given.")


class CardChoice(Strict):
    gpu: CardIndex | None = Field(None, description="One card, by its index.")


class Cordon(CardChoice):
    reason: Reason


class Uncordon(CardChoice):
    cards: bool | None = Field(
        None,
        description="Whether its cordoned cards come back. By default, if the node itself is in service.",
    )


class Drain(Strict):
    reason: Reason
    deadline: Seconds = Field(description="From now. Jobs still running then are stopped.")


class ManyChanges(NodeChanges, NodeSelection):
    """A key that is left out stays as it is on each node. One that is null or empty is cleared."""


class ManyCordon(Cordon, NodeSelection):
    pass


class ManyUncordon(Uncordon, NodeSelection):
    pass


class ManyDrain(Drain, NodeSelection):
    pass


class ManyUpgrade(NodeSelection):
    reinstall: bool = Field(False, description="Also the workers that are up to date.")


class JoinRequest(Strict):
    uses: Count = Field(1, ge=1, le=10000)
    expires_in: Seconds = 86400


def _after(act: Callable[[Node], str], name: str) -> schemas.Node:
    """Apply an action, and return its node with what it did."""
    outcome = act(node := node_named(name))
    return show_node(load_node(node)).model_copy(update={"outcome": outcome})


def _after_each(act: Callable[[Node], str], chosen: NodeSelection) -> schemas.NodeOutcomes:
    done = {node.pk: outcome for node, outcome in node_actions.to_each(chosen, act).items()}
    views = load_fleet(fresh=True, pk=list(done))
    nodes = [show_node(view).model_copy(update={"outcome": done[view.node.pk]}) for view in views]
    return schemas.NodeOutcomes(nodes=nodes)


@router.get("/nodes", response=responses(schemas.Page[schemas.Node]))
def list_nodes(request: HttpRequest, query: Query[NodePaging]) -> HttpResponse:
    """Retired nodes are left out."""
    rows = Node.objects.filter(retired_at=None).only("pk")
    for labels in map(selection.parsed_labels, query.label):
        rows = rows.filter(pk__in=selection.ids_with(labels))
    page = query.page(rows, lambda node: node.pk)
    items = ",".join(map(node_as_json, load_fleet(pk=page["items"])))
    body = f'{{"items":[{items}],"next":{json.dumps(page["next"])}}}'
    return HttpResponse(body, content_type="application/json")


@router.patch("/nodes", response=_NODES)
def change_nodes(request: HttpRequest, body: ManyChanges) -> schemas.NodeOutcomes:
    """Change the settings of all of the chosen nodes, or of none."""
    return _after_each(partial(node_actions.change, by=member(request), asked=body), body)


@router.post(
    "/nodes/import", response=responses(schemas.ImportResult), openapi_extra={"requestBody": blobs.BINARY}
)
def import_nodes(request: HttpRequest, dry_run: bool = False) -> schemas.ImportResult:
    """The body is the file: YAML, JSON or CSV. All or nothing."""
    return importing.import_nodes(request.body, admin(request), dry_run)


@router.get(
    "/nodes/export", response=responses(None), openapi_extra=answers_with(*exporting.CONTENT_TYPES.values())
)
def export_nodes(request: HttpRequest, format: exporting.Format = "yaml") -> HttpResponse:
    admin(request)
    content_type = f"{exporting.CONTENT_TYPES[format]}; charset=utf-8"
    headers = {"Content-Disposition": f'attachment; filename="inventory.{format}"'}
    return HttpResponse(exporting.export(format), content_type=content_type, headers=headers)


@router.get("/nodes/{name}", response=_NODE)
def get_node(request: HttpRequest, name: str) -> schemas.Node:
    return show_node(load_node(node_named(name)))


@router.patch("/nodes/{name}", response=_NODE)
def change_node(request: HttpRequest, name: str, body: NodeChanges) -> schemas.Node:
    """An admin may set everything. The node's owner may set `hours` and `time_zone`."""
    return _after(partial(node_actions.change, by=member(request), asked=body), name)


@router.post("/nodes/{name}/cordon", response=_NODE)
def cordon_node(request: HttpRequest, name: str, body: Cordon) -> schemas.Node:
    """The node, or one card, takes no new jobs. Running ones carry on, though a drain's deadline stands."""
    return _after(partial(node_actions.cordon, by=member(request), reason=body.reason, gpu=body.gpu), name)


@router.post("/nodes/{name}/uncordon", response=_NODE)
def uncordon_node(request: HttpRequest, name: str, body: Uncordon = Uncordon()) -> schemas.Node:  # noqa: B008
    """For a whole node, this also ends a drain or a quarantine. An owner lifts only their own cordon."""
    return _after(partial(node_actions.uncordon, by=member(request), gpu=body.gpu, cards=body.cards), name)


@router.post("/nodes/{name}/drain", response=_NODE)
def drain_node(request: HttpRequest, name: str, body: Drain) -> schemas.Node:
    by = admin(request)
    return _after(partial(node_actions.drain, by=by, reason=body.reason, deadline_s=body.deadline), name)


@router.post("/nodes/{name}/revoke", response=_NODE)
def revoke_node(request: HttpRequest, name: str) -> schemas.Node:
    """Its worker is shut out until it enrols again."""
    return _after(partial(node_actions.revoke, by=admin(request)), name)


@router.post("/nodes/{name}/declare-dead", response=_NODE)
def declare_node_dead(request: HttpRequest, name: str) -> schemas.Node:
    """Give up on an offline node's jobs: those with retries move, the others fail."""
    return _after(partial(node_actions.declare_dead, by=admin(request)), name)


@router.post("/nodes/{name}/retire", response=_NODE)
def retire_node(request: HttpRequest, name: str) -> schemas.Node:
    """Take it out of the inventory, keeping its history."""
    return _after(partial(node_actions.retire, by=admin(request)), name)


@router.post("/nodes/{name}/remove-lost-cards", response=_NODE)
def remove_lost_cards(request: HttpRequest, name: str) -> schemas.Node:
    """Forget the cards that its driver no longer lists."""
    return _after(partial(node_actions.remove_lost_cards, by=admin(request)), name)


# These act on all of the chosen nodes, or on none. Under /nodes, their paths would hide nodes of those names.
@router.post("/node-actions/cordon", response=_NODES)
def cordon_nodes(request: HttpRequest, body: ManyCordon) -> schemas.NodeOutcomes:
    by = member(request)
    return _after_each(partial(node_actions.cordon, by=by, reason=body.reason, gpu=body.gpu), body)


@router.post("/node-actions/uncordon", response=_NODES)
def uncordon_nodes(request: HttpRequest, body: ManyUncordon) -> schemas.NodeOutcomes:
    by = member(request)
    return _after_each(partial(node_actions.uncordon, by=by, gpu=body.gpu, cards=body.cards), body)


@router.post("/node-actions/drain", response=_NODES)
def drain_nodes(request: HttpRequest, body: ManyDrain) -> schemas.NodeOutcomes:
    by = admin(request)
    return _after_each(partial(node_actions.drain, by=by, reason=body.reason, deadline_s=body.deadline), body)


@router.post("/node-actions/revoke", response=_NODES)
def revoke_nodes(request: HttpRequest, body: NodeSelection) -> schemas.NodeOutcomes:
    return _after_each(partial(node_actions.revoke, by=admin(request)), body)


@router.post("/node-actions/declare-dead", response=_NODES)
def declare_nodes_dead(request: HttpRequest, body: NodeSelection) -> schemas.NodeOutcomes:
    return _after_each(partial(node_actions.declare_dead, by=admin(request)), body)


@router.post("/node-actions/retire", response=_NODES)
def retire_nodes(request: HttpRequest, body: NodeSelection) -> schemas.NodeOutcomes:
    return _after_each(partial(node_actions.retire, by=admin(request)), body)


@router.post("/node-actions/upgrade", response=_NODES)
def upgrade_nodes(request: HttpRequest, body: ManyUpgrade) -> schemas.NodeOutcomes:
    """Upgrade workers to the server's version, one at a time. Each node's `upgrade` shows how it goes."""
    return _after_each(partial(upgrades.request, by=admin(request), reinstall=body.reinstall), body)


@router.post("/node-actions/cancel-upgrade", response=_NODES)
def cancel_upgrades(request: HttpRequest, body: NodeSelection) -> schemas.NodeOutcomes:
    return _after_each(partial(upgrades.cancel, by=admin(request)), body)


@router.get("/alerts", response=responses(schemas.Alerts))
def list_alerts(request: HttpRequest) -> schemas.Alerts:
    """What needs attention. Only an admin's list has the jobs that can run nowhere."""
    found = alerts.for_person(person(request), load_fleet())
    return schemas.Alerts(items=[from_row(schemas.Alert, one, node=one.node or None) for one in found])


@router.post("/join-tokens", response=responses(schemas.JoinToken, 201))
def create_join_token(request: HttpRequest, body: JoinRequest = JoinRequest()) -> Status[schemas.JoinToken]:  # noqa: B008
    token = enrolment.issue_join_token(admin(request), body.uses, body.expires_in)
    url = settings.PUBLIC_URL or request.build_absolute_uri("/").rstrip("/")
    token.command = install_command(url, token.token, token.script_sha256)
    return Status(201, token)
