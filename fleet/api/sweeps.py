"""The routes for sweeps."""

from typing import Any

from django.http import HttpRequest
from ninja import Field, Header, Query, Router, Schema, Status

from fleet import lifecycle, submission
from fleet.accounts.auth import person
from fleet.api import lookup
from fleet.api.jobs import Once
from fleet.core.errors import Refusal, find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.jobs.models import Sweep
from fleet.jobs.models.jobs import ACTIVE
from fleet.serializers.sweep_serializer import show_sweep, summarise
from gpufleet import schemas
from gpufleet.fields import Count, Line, Strict
from gpufleet.spec import JobSpec
from gpufleet.states import JobState

router = Router(tags=["sweeps"])


class SweepPaging(Paging):
    limit: int = Field(20, ge=1, le=1000)


class Order(Schema):
    sort: Line | None = Field(None, description="A metric; with a minus before it, the worst come first.")


class Sparing(Strict):
    keep_best: Count = Field(0, ge=0, le=1000, description="How many of the leaderboard's best go on.")
    sort: Line | None = Field(None, pattern="^[^-]", description="The metric that says which are best.")


_NONE = Sparing()
_UNRANKED = "Wait until its jobs report the metric, or name another."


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
def cancel_sweep(request: HttpRequest, sweep_id: int, body: Sparing = _NONE) -> schemas.Sweep:
    """Cancel its jobs that have not ended: all of them, or all but the best."""
    sweep, user = lookup.manageable(request, any_sweep(sweep_id)), person(request)
    spared = _best_of(show_sweep(sweep, user, body.sort), body.keep_best) if body.keep_best else []
    lifecycle.cancel_all(list(sweep.jobs.filter(state__in=ACTIVE).exclude(pk__in=spared)), user)
    return show_sweep(sweep, user, body.sort)


def _best_of(sweep: schemas.Sweep, count: int) -> list[int]:
    if sweep.best_job_id is None:
        why = sweep.ranking if sweep.sorted_by in sweep.metric_names and not sweep.direction else ""
        raise Refusal(f"Sweep {sweep.id} has no best job, so nothing was cancelled. {why or _UNRANKED}")
    lost = (JobState.FAILED, JobState.CANCELLED)
    ranked = (one for one in sweep.leaderboard if sweep.sorted_by in one.metrics and one.state not in lost)
    return [one.job_id for one in ranked][:count]


@router.post("/sweeps/{sweep_id}/retry", response=responses(schemas.Sweep))
def retry_sweep(request: HttpRequest, sweep_id: int) -> schemas.Sweep:
    """Queue its failed jobs again."""
    sweep = lookup.owned(request, any_sweep(sweep_id))
    with exclusive():
        for job in sweep.jobs.filter(state=JobState.FAILED).order_by("pk"):
            lifecycle.retry(job, person(request))
    return show_sweep(sweep, person(request))
