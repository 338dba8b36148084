"""The routes for nodes, the inventory's import and export, and join tokens."""

import json
from typing import Annotated

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router, Status
from pydantic import Field

from fleet.accounts.auth import admin
from fleet.cluster.node_cache import load_fleet, load_node
from fleet.core import blobs
from fleet.core.errors import find
from fleet.core.pagination import Paging, answers_with, responses
from fleet.inventory import enrolment, exporting, importing
from fleet.inventory.models import Node
from fleet.lifecycle import node_actions
from fleet.serializers.node_serializer import node_as_json, show_node
from gpufleet import schemas
from gpufleet.fields import Count, Line, Seconds, Strict

router = Router(tags=["nodes"])
_NODE = responses(schemas.Node)


class NodePaging(Paging):
    limit: int = Field(1000, ge=1, le=1000)


class CardChoice(Strict):
    gpu: Annotated[Count, Field(ge=0, le=10**6)] | None = Field(None, description="One card, by its index.")


class Cordon(CardChoice):
    reason: Line = Field(min_length=1)


class Drain(Strict):
    reason: Line = Field(min_length=1)
    deadline: Seconds = Field(description="From now. Jobs still running then are stopped.")


class JoinRequest(Strict):
    uses: Count = Field(1, ge=1, le=10000)
    expires_in: Seconds = 86400


def node_named(name: str) -> Node:
    missing = f"There is no node {name!r:.70}. `gpufleet nodes` lists them."
    return find(Node.objects.all(), missing, name__iexact=name)


@router.get("/nodes", response=responses(schemas.Page[schemas.Node]))
def list_nodes(request: HttpRequest, query: Query[NodePaging]) -> HttpResponse:
    """Retired nodes are left out."""
    page = query.page(Node.objects.filter(retired_at=None).only("pk"), lambda node: node.pk)
    items = ",".join(map(node_as_json, load_fleet(pk=page["items"])))
    body = f'{{"items":[{items}],"next":{json.dumps(page["next"])}}}'
    return HttpResponse(body, content_type="application/json")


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


@router.post("/nodes/{name}/cordon", response=_NODE)
def cordon_node(request: HttpRequest, name: str, body: Cordon) -> schemas.Node:
    """The node, or one card, takes no new jobs. Running ones carry on."""
    node_actions.cordon(node_named(name), admin(request), body.reason, body.gpu)
    return get_node(request, name)


@router.post("/nodes/{name}/uncordon", response=_NODE)
def uncordon_node(request: HttpRequest, name: str, body: CardChoice = CardChoice()) -> schemas.Node:  # noqa: B008
    """For a whole node, this also ends a drain and lifts a quarantine."""
    node_actions.uncordon(node_named(name), admin(request), body.gpu)
    return get_node(request, name)


@router.post("/nodes/{name}/drain", response=_NODE)
def drain_node(request: HttpRequest, name: str, body: Drain) -> schemas.Node:
    node_actions.drain(node_named(name), admin(request), body.reason, body.deadline)
    return get_node(request, name)


@router.post("/nodes/{name}/revoke", response=_NODE)
def revoke_node(request: HttpRequest, name: str) -> schemas.Node:
    """Its worker is shut out until it enrols again."""
    node_actions.revoke(node_named(name), admin(request))
    return get_node(request, name)


@router.post("/nodes/{name}/declare-dead", response=_NODE)
def declare_node_dead(request: HttpRequest, name: str) -> schemas.Node:
    """Give up on an offline node's jobs: those with retries move, the others fail."""
    node_actions.declare_dead(node_named(name), admin(request))
    return get_node(request, name)


@router.post("/nodes/{name}/retire", response=_NODE)
def retire_node(request: HttpRequest, name: str) -> schemas.Node:
    """Take it out of the inventory, keeping its history."""
    node_actions.retire(node_named(name), admin(request))
    return get_node(request, name)


@router.post("/join-tokens", response=responses(schemas.JoinToken, 201))
def create_join_token(request: HttpRequest, body: JoinRequest = JoinRequest()) -> Status[schemas.JoinToken]:  # noqa: B008
    return Status(201, enrolment.issue_join_token(admin(request), body.uses, body.expires_in))
