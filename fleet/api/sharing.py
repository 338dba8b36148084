"""The routes for bookings and borrowed workstations. A booking is made as any job is."""

from typing import Any

from django.http import HttpRequest
from ninja import Query, Router
from pydantic import Field

from fleet.accounts.auth import member, person
from fleet.cluster.node_cache import load_node
from fleet.core.pagination import Paging, responses
from fleet.inventory.selection import node_named
from fleet.jobs.models import Job
from fleet.lifecycle import lending
from fleet.serializers import job_serializer
from fleet.serializers.node_serializer import show_node
from gpufleet import schemas
from gpufleet.fields import Seconds, Strict

router = Router(tags=["sharing"])
RECLAIM_S = 8 * 3600


class Reclaim(Strict):
    duration: Seconds = Field(RECLAIM_S, gt=0, description="How long others keep off. 8h by default.")


_AS_USUAL = Reclaim()


@router.get("/bookings", response=responses(schemas.Page[schemas.Job]))
def list_bookings(request: HttpRequest, paging: Query[Paging]) -> dict[str, Any]:
    """The bookings that are to come, or under way."""
    viewer, found = person(request), Job.bookings()
    if viewer.only_project:
        found = found.filter(project__name=viewer.only_project)
    page = paging.page(found.only("pk"), lambda job: job.pk)
    return page | {"items": job_serializer.show_rows(page["items"], viewer)}


@router.post("/nodes/{name}/reclaim", response=responses(schemas.Node))
def reclaim_node(request: HttpRequest, name: str, body: Reclaim = _AS_USUAL) -> schemas.Node:
    """For its owner, or an admin. Others' jobs are stopped with their grace, and requeued."""
    lending.reclaim(node := node_named(name), member(request), body.duration)
    return show_node(load_node(node))


@router.post("/nodes/{name}/lend", response=responses(schemas.Node))
def lend_node(request: HttpRequest, name: str) -> schemas.Node:
    """Let others use a reclaimed node again, in its hours."""
    lending.lend(node := node_named(name), member(request))
    return show_node(load_node(node))
