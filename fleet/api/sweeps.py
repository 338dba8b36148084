"""The routes for sweeps."""

from typing import Any

from django.http import HttpRequest
from ninja import Field, Header, Query, Router, Schema, Status

from fleet import lifecycle, submission
from fleet.accounts.auth import person
from fleet.api import lookup
from fleet.api.jobs import Once
from fleet.core.errors import find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.jobs.models import Sweep
from fleet.jobs.models.jobs import ACTIVE
from fleet.serializers.sweep_serializer import show_sweep, summarise
from gpufleet import schemas
from gpufleet.fields import Line
from gpufleet.spec import JobSpec
from gpufleet.states import JobState

router = Router(tags=["sweeps"])


class SweepPaging(Paging):
    limit: int = Field(20, ge=1, le=1000)


class Order(Schema):
    sort: Line | None = Field(None, description="A metric; with a minus before it, the worst come first.")


def any_sweep(sweep_id: int) -> Sweep:
    missing = f"There is no sweep {sweep_id}. `gpufleet sweeps` lists them."
    return find(Sweep.objects.select_related("owner"), missing, pk=sweep_id)


@router.post("/sweeps", response=responses(schemas.Sweep, 201))
def submit_sweep(request: HttpRequest, spec: JobSpec, headers: Header[Once]) -> Status[schemas.Sweep]:
    """A job with a `sweep`."""
    sweep = submission.submit_sweep(person(request), spec, headers.key)
    return Status(201, show_sweep(sweep, person(request)))


@router.get("/sweeps", response=responses(schemas.Page[schemas.Sweep]))
def list_sweeps(request: HttpRequest, query: Query[SweepPaging]) -> dict[str, Any]:
    """Newest first."""
    page = query.page(Sweep.objects.select_related("owner"), lambda sweep: sweep, newest_first=True)
    return {**page, "items": summarise(page["items"], person(request))}


@router.get("/sweeps/{sweep_id}", response=responses(schemas.Sweep))
def get_sweep(request: HttpRequest, sweep_id: int, query: Query[Order]) -> schemas.Sweep:
    return show_sweep(any_sweep(sweep_id), person(request), query.sort)


@router.post("/sweeps/{sweep_id}/cancel", response=responses(schemas.Sweep))
def cancel_sweep(request: HttpRequest, sweep_id: int) -> schemas.Sweep:
    sweep = lookup.manageable(request, any_sweep(sweep_id))
    with exclusive():
        for job in sweep.jobs.filter(state__in=ACTIVE):
            lifecycle.cancel(job, person(request))
    return show_sweep(sweep, person(request))


@router.post("/sweeps/{sweep_id}/retry", response=responses(schemas.Sweep))
def retry_sweep(request: HttpRequest, sweep_id: int) -> schemas.Sweep:
    """Queue its failed jobs again."""
    sweep = lookup.owned(request, any_sweep(sweep_id))
    with exclusive():
        for job in sweep.jobs.filter(state=JobState.FAILED).order_by("pk"):
            lifecycle.retry(job, person(request))
    return show_sweep(sweep, person(request))
