"""The routes that submit, preview and list jobs."""

import re
from typing import Literal

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from ninja import Field, Header, Query, Router, Schema, Status

from fleet import submission
from fleet.accounts.auth import person
from fleet.accounts.models import User
from fleet.api import lookup
from fleet.core.pagination import Paging, responses
from fleet.jobs.kind import KINDS
from fleet.jobs.models import Job
from fleet.serializers import job_serializer
from gpufleet import schemas
from gpufleet.fields import MAX_ID, Line
from gpufleet.spec import JobSpec
from gpufleet.states import JobState

router = Router(tags=["jobs"])


class Once(Schema):
    key: Line = Field("", alias="Idempotency-Key", description="Sending it again gives the same job.")


class JobFilter(Paging):
    state: list[JobState] = Field([], description="Repeat it for several.")
    owner: Line | None = None
    project: Line | None = None
    sweep: int | None = Field(None, ge=1, le=MAX_ID)
    kind: Literal[KINDS] | None = None  # type: ignore[valid-type]
    q: Line | None = Field(None, description="Part of a name, or an id.")

    def rows(self, viewer: User) -> QuerySet[Job]:
        wanted: dict[str, object] = {"state__in": self.state, "sweep": self.sweep, "kind": self.kind}
        wanted |= {"owner__username": self.owner, "project__name": self.project}
        jobs = Job.objects.filter(**{lookup: value for lookup, value in wanted.items() if value})
        if not self.q:
            return jobs
        found = Q(name__icontains=self.q)
        if not viewer.is_superuser:  # A search must not give a private command away, letter by letter.
            found &= Q(is_named=True) | Q(owner=viewer) | Q(project__in=list(viewer.project_roles))
        number = re.fullmatch(r"#?([0-9]{1,17})", self.q)
        return jobs.filter(found | Q(pk=int(number[1])) if number else found)


@router.post("/jobs", response=responses(schemas.Job, 201))
def submit_job(request: HttpRequest, spec: JobSpec, headers: Header[Once]) -> Status[schemas.Job]:
    job = submission.submit(person(request), spec, headers.key)
    return Status(201, job_serializer.show_job(job, person(request)))


@router.post("/jobs/preview", response=responses(schemas.Preview))
def preview_job(request: HttpRequest, spec: JobSpec) -> schemas.Preview:
    """Where and when the job would run. Stores nothing."""
    return submission.preview(person(request), spec)


@router.get("/jobs", response=responses(schemas.Page[schemas.Job]))
def list_jobs(request: HttpRequest, query: Query[JobFilter]) -> HttpResponse:
    """Newest first."""
    page = query.page(query.rows(person(request)).only("pk"), lambda job: job.pk, newest_first=True)
    items = job_serializer.show_all(job_serializer.load(page["items"]), person(request))
    # Ninja would validate each job again, which takes as long as making it.
    answer = schemas.Page[schemas.Job](items=items, next=page["next"])
    return HttpResponse(answer.model_dump_json(), content_type="application/json")


@router.get("/jobs/{job_id}", response=responses(schemas.Job))
def get_job(request: HttpRequest, job_id: int) -> schemas.Job:
    return job_serializer.show_job(lookup.any_job(job_id), person(request))
