from typing import Any

from django.conf import settings
from django.db.models import Q
from django.http import FileResponse, HttpRequest, StreamingHttpResponse
from ninja import Field, Header, Query, Router, Schema, Status

from fleet.accounts.auth import person
from fleet.jobs import access, lifecycle, present, streams, submission
from fleet.jobs.models import Upload
from fleet.web import files, resumable
from fleet.web.errors import find
from fleet.web.paging import Paging, responses
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import MAX_ID, Line
from gpufleet.spec import UPLOAD_PREFIX, JobSpec
from gpufleet.states import JobState, LaunchState

router = Router(tags=["jobs"])
_BYTES = {"responses": {200: {"description": "The bytes.", **files.BINARY}}}


class Once(Schema):
    key: Line = Field("", alias="Idempotency-Key", description="Sending it again gives the same job.")


class JobFilter(Paging):
    state: list[JobState] = Field([], description="Repeat it for several.")
    owner: Line | None = None
    project: Line | None = None


class Part(Schema):
    attempt: int | None = Field(None, ge=1, description="By default, the latest.")
    node: Line | None = Field(None, description="For a job on several nodes; by default, the first.")


class LogRange(Part):
    offset: int = Field(0, ge=-MAX_ID, le=MAX_ID, description="In bytes. Below zero, it counts from the end.")
    limit: int | None = Field(None, ge=1, description="The most bytes to send.")


class MetricsRange(Part, Paging):
    limit: int = Field(1000, ge=1, le=10000)


class Files(Schema):
    attempt: int | None = Field(None, ge=1, description="By default, the latest.")
    checkpoint: bool = Field(False, description="The checkpoint folder of an attempt that did not succeed.")


class FilePage(Files, Paging):
    pass


@router.post("/jobs", response=responses(schemas.Job, 201))
def submit_job(request: HttpRequest, spec: JobSpec, headers: Header[Once]) -> Status[schemas.Job]:
    job = submission.submit(person(request), spec, headers.key)
    return Status(201, get_job(request, job.pk))


@router.post("/jobs/preview", response=responses(schemas.Preview))
def preview_job(request: HttpRequest, spec: JobSpec) -> schemas.Preview:
    """Where and when the job would run. Stores nothing."""
    return submission.preview(person(request), spec)


@router.get("/jobs", response=responses(schemas.Page[schemas.Job]))
def list_jobs(request: HttpRequest, query: Query[JobFilter]) -> dict[str, Any]:
    """Newest first."""
    wanted = {"state__in": query.state, "owner__username": query.owner, "project__name": query.project}
    jobs = present.jobs().filter(Q(**{lookup: value for lookup, value in wanted.items() if value}))
    return query.page(jobs, lambda job: present.show_job(job, person(request)), newest_first=True)


@router.get("/jobs/{job_id}", response=responses(schemas.Job))
def get_job(request: HttpRequest, job_id: int) -> schemas.Job:
    return present.show_job(access.any_job(job_id), person(request))


@router.post("/jobs/{job_id}/cancel", response=responses(schemas.Job))
def cancel_job(request: HttpRequest, job_id: int) -> schemas.Job:
    """A running job shows as cancelled once its processes are gone. An ended job stays as it is."""
    lifecycle.cancel(access.own_job(request, job_id), person(request))
    return get_job(request, job_id)


@router.get("/jobs/{job_id}/events", response=responses(schemas.Page[schemas.Event]))
def list_events(request: HttpRequest, job_id: int, query: Query[Paging]) -> dict[str, Any]:
    """What gpufleet has to say about the job, which is never mixed into its log."""
    events = access.own_job(request, job_id).events.all()
    return query.page(events, lambda event: schemas.Event.model_validate(event, from_attributes=True))


@router.get("/jobs/{job_id}/logs", response=responses(None), openapi_extra=_BYTES)
def get_log(request: HttpRequest, job_id: int, query: Query[LogRange]) -> Any:
    """Standard output and error, as raw bytes. `X-Log-Offset` says where they start."""
    launch = access.launch_of(access.own_job(request, job_id), query.attempt, query.node)
    size = streams.size_of(launch.pk, "log") if launch else 0
    offset = max(0, size + query.offset) if query.offset < 0 else query.offset
    length = max(0, min(size - offset, query.limit or size))
    return StreamingHttpResponse(
        streams.read(launch.pk, "log", offset, length) if launch else [],
        content_type="text/plain; charset=utf-8",
        headers={"Content-Length": length, "X-Log-Offset": offset, "X-Log-Size": size},
    )


@router.get("/jobs/{job_id}/metrics", response=responses(schemas.Metrics))
def get_metrics(request: HttpRequest, job_id: int, query: Query[MetricsRange]) -> schemas.Metrics:
    """The objects that the job appended to its metrics file, in order."""
    launch = access.launch_of(access.own_job(request, job_id), query.attempt, query.node)
    if launch is None:
        return schemas.Metrics(items=[], next=None, end="0")
    complete = launch.state == LaunchState.ENDED
    points, end, more = streams.read_metrics(launch.pk, int(query.cursor or 0), query.limit, complete)
    return schemas.Metrics(items=points, next=str(end) if more else None, end=str(end))


@router.get("/jobs/{job_id}/artifacts", response=responses(schemas.Page[schemas.Artifact]))
def list_artifacts(request: HttpRequest, job_id: int, query: Query[FilePage]) -> dict[str, Any]:
    found = access.files_of(access.own_job(request, job_id), query.attempt, query.checkpoint)
    return query.page(found, lambda file: schemas.Artifact.model_validate(file, from_attributes=True))


@router.get("/jobs/{job_id}/artifacts/{path:path}", response=responses(None), openapi_extra=_BYTES)
def get_artifact(request: HttpRequest, job_id: int, path: str, query: Query[Files]) -> FileResponse:
    found = access.files_of(access.own_job(request, job_id), query.attempt, query.checkpoint)
    file = find(found, f"Job {job_id} has no such file. GET /jobs/{job_id}/artifacts lists them.", path=path)
    return files.send_blob(request, file.sha256, path.rpartition("/")[2])


@router.post("/uploads", response=responses(schemas.Upload, 201), openapi_extra={"requestBody": files.BINARY})
def upload(request: HttpRequest) -> Status[schemas.Upload]:
    """The body is the file: a tar archive of code, or a data set. A form with one file works too."""
    if request.content_type == "multipart/form-data":
        files.body_length(request, settings.MAX_UPLOAD_BYTES)
        if len(request.FILES) != 1:
            raise InvalidInput(("body", "must hold exactly one file; or send the file itself as the body"))
        blocks = request.FILES.getlist(next(iter(request.FILES)))[0].chunks()
    else:
        blocks = files.body_blocks(request, settings.MAX_UPLOAD_BYTES)
    return Status(201, _register_upload(request, *files.store_blob(blocks)))


@router.get("/uploads/resumable", response=responses(resumable.Received))
def get_upload_progress(request: HttpRequest, whole: Query[resumable.Whole]) -> resumable.Received:
    """How much of this file the server has from you."""
    return resumable.received(f"user-{person(request).pk}", whole, _has_uploaded(request, whole))


@router.put(
    "/uploads/resumable", response=responses(schemas.Upload, 201), openapi_extra={"requestBody": files.BINARY}
)
def resume_upload(request: HttpRequest, rest: Query[resumable.Rest]) -> Status[schemas.Upload]:
    """The body is the file from `offset` on. What arrives before a break is kept for a day."""
    if not (rest.offset == rest.size and _has_uploaded(request, rest)):
        sender = f"user-{person(request).pk}"
        files.keep(resumable.receive(request, sender, rest, settings.MAX_UPLOAD_BYTES), rest.sha256)
    return Status(201, _register_upload(request, rest.sha256, rest.size))


def _has_uploaded(request: HttpRequest, whole: resumable.Whole) -> bool:
    return Upload.objects.filter(pk=whole.sha256, size_bytes=whole.size, uploaders=person(request)).exists()


def _register_upload(request: HttpRequest, sha256: str, size: int) -> schemas.Upload:
    Upload.register(sha256, size, person(request))
    return schemas.Upload(ref=UPLOAD_PREFIX + sha256, sha256=sha256, size_bytes=size)
