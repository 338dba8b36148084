"""The routes that submit, preview and list jobs."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from ninja import Field, Header, Query, Router, Schema, Status
from pydantic import BaseModel, RootModel

from fleet import editing, lifecycle, submission
from fleet.accounts.auth import member, person
from fleet.accounts.models import User
from fleet.api import lookup
from fleet.core.pagination import Paging, responses
from fleet.jobs.kind import KINDS
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE
from fleet.serializers import job_serializer
from fleet.slurm.translation import translate
from gpufleet import jobfile, schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import AS_LIST, MAX_ID, Line, Strict, Text
from gpufleet.spec import MAX_ARGUMENT_BYTES, JobSpec
from gpufleet.states import JobState

router = Router(tags=["jobs"])


class Once(Schema):
    key: Line = Field("", alias="Idempotency-Key", description="Sending it again gives the same job.")


class Matching(BaseModel):
    state: list[JobState] = Field([], description="Repeat it for several.")
    owner: Line | None = None
    project: Line | None = None
    sweep: int | None = Field(None, ge=1, le=MAX_ID)
    kind: Literal[KINDS] | None = None  # type: ignore[valid-type]
    q: Line | None = Field(None, description="Part of a name, or an id.")

    @property
    def narrows(self) -> bool:
        return any(getattr(self, name) for name in Matching.model_fields)

    def rows(self, viewer: User) -> QuerySet[Job]:
        wanted: dict[str, object] = {"state__in": self.state, "sweep": self.sweep, "kind": self.kind}
        wanted |= {"owner__username": self.owner, "project__name": self.project}
        jobs = Job.objects.filter(**{lookup: value for lookup, value in wanted.items() if value})
        if viewer.only_project:
            jobs = jobs.filter(project__name=viewer.only_project)
        if not self.q:
            return jobs
        found = Q(name__icontains=self.q)
        if not viewer.is_superuser:  # A search must not give a private command away, letter by letter.
            found &= Q(is_named=True) | Q(owner=viewer) | Q(project__in=list(viewer.project_roles))
        number = re.fullmatch(r"#?([0-9]{1,17})", self.q)
        return jobs.filter(found | Q(pk=int(number[1])) if number else found)


class JobFilter(Matching, Paging):
    pass


class Changes(RootModel[dict[Text, Any]]):
    """Settings as in a job file. Keys may be dotted, as resources.vram. Null removes one."""


class BatchScript(Strict):
    script: Text = Field(max_length=MAX_ARGUMENT_BYTES)
    name: Line = Field("sbatch", description="The file's, for a script that gives no --job-name.")
    options: list[Text] = Field([], max_length=1000, description="As on sbatch's command line.")
    arguments: list[Text] = []
    variables: dict[Text, Text] = {}
    now: datetime | None = Field(None, description="Its zone is that of --begin. By default, UTC.")


class Cancelling(Matching, Strict):
    """Without `owner`, only your own jobs match."""

    state: Annotated[list[JobState], AS_LIST] = []
    dry_run: bool = Field(False, description="List them, and cancel none.")


@router.post("/jobs", response=responses(schemas.Job, 201))
def submit_job(request: HttpRequest, spec: JobSpec, headers: Header[Once]) -> Status[schemas.Job]:
    job = submission.submit(person(request), spec, headers.key)
    return Status(201, job_serializer.show_job(job, person(request)))


@router.post("/jobs/preview", response=responses(schemas.Preview))
def preview_job(request: HttpRequest, spec: JobSpec) -> schemas.Preview:
    """Where and when the job would run. Stores nothing."""
    return submission.preview(person(request), spec)


@router.post("/jobs/from-sbatch", response=responses(dict[str, Any]))
def translate_batch_script(request: HttpRequest, body: BatchScript) -> dict[str, Any]:
    """The job that a Slurm script stands for. Add its `code`, and submit it; an array, as a sweep."""
    zone = (body.now and body.now.tzinfo) or UTC
    given = body.name, body.options, body.arguments, body.variables
    return JobSpec.parse(translate(person(request), body.script, zone, *given)).to_json()


@router.post("/jobs/cancel", response=responses(schemas.Cancelled))
def cancel_jobs(request: HttpRequest, body: Cancelling) -> schemas.Cancelled:
    """Cancel the queued and running jobs that match a filter, and that you may cancel."""
    user = member(request)
    if not body.narrows:
        raise InvalidInput(("", "Give a filter. For all of your jobs, give your name as the owner."))
    found = body.rows(user).filter(state__in=ACTIVE, **{} if body.owner else {"owner": user})
    jobs = list(found.order_by("-pk").only("owner", "project"))
    allowed = [job for job in jobs if job.is_managed_by(user)]
    if not body.dry_run:
        lifecycle.cancel_all(allowed, user)
    return schemas.Cancelled(job_ids=sorted(job.pk for job in allowed), not_allowed=len(jobs) - len(allowed))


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


@router.patch("/jobs/{job_id}", response=responses(schemas.Job))
def edit_job(request: HttpRequest, job_id: int, body: Changes) -> schemas.Job:
    """Change a queued job in place, or a running job's `time_limit`."""
    given = body.root["changes"] if body.root.keys() == {"changes"} else body.root
    if not isinstance(given, dict):
        raise InvalidInput(("changes", "must be a mapping of keys to values"))
    editing.edit(
        lookup.manageable(request, lookup.any_job(job_id)), person(request), jobfile.as_changes(given)
    )
    return get_job(request, job_id)
