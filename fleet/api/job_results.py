"""The routes for a job's events, logs, metrics and files."""

import stat
from functools import partial
from typing import Any

from django.http import FileResponse, Http404, HttpRequest, StreamingHttpResponse
from ninja import Field, Query, Router, Schema

from fleet.accounts.auth import member, person
from fleet.adapters import examples
from fleet.api import lookup
from fleet.api.jobs import get_job
from fleet.core import blobs, zips
from fleet.core.errors import Gone, Refusal, find
from fleet.core.pagination import Paging, answers_with, responses
from fleet.jobs.models import Launch
from fleet.jobs.storage import log_files
from fleet.lifecycle import deliveries
from fleet.maintenance import retention
from fleet.serializers import from_row
from gpufleet import schemas
from gpufleet.fields import MAX_ID, Line, Text
from gpufleet.states import LaunchState

router = Router(tags=["results"])
_BYTES, _ZIP = answers_with("application/octet-stream"), answers_with("application/zip")


class Part(Schema):
    attempt: int | None = Field(None, ge=1, description="By default, the latest.")
    node: Line | None = Field(None, description="For a job on several nodes; by default, the first.")
    rank: int | None = Field(None, ge=0, description="The place in the attempt's `nodes`, where one repeats.")


class Log(Part):
    setup: bool = Field(False, description="The log of building its environment.")

    def find(self, request: HttpRequest, job_id: int) -> tuple[Launch | None, log_files.Stream]:
        launch = lookup.launch_of(lookup.open_job(request, job_id), self.attempt, self.node, self.rank)
        if launch and launch.log_deleted:
            raise Gone(f"The log of job {job_id} has been deleted for its age. GPUFLEET_KEEP_LOGS sets that.")
        return (launch and launch.holder, "setup") if self.setup else (launch, "log")


class LogSearch(Log, Paging):
    q: Text = Field(min_length=1, max_length=500, description="Plain text. ASCII letters match in any case.")


class LogRange(Log):
    offset: int = Field(0, ge=-MAX_ID, le=MAX_ID, description="In bytes. Below zero, it counts from the end.")
    limit: int | None = Field(None, ge=1, description="The most bytes to send.")


class MetricsRange(Part, Paging):
    limit: int = Field(1000, ge=1, le=10000)


class Examples(Schema):
    attempt: int | None = Field(None, ge=1, description="By default, the latest that has any.")


class OfAttempt(Schema):
    attempt: int | None = Field(None, ge=1, description="By default, the latest.")


class Files(OfAttempt):
    checkpoint: bool = Field(False, description="The checkpoint folder of an attempt that did not succeed.")


class FilePage(Files, Paging):
    pass


class Folder(Files):
    folder: Text = Field("", description="Only what lies in it.")


@router.get("/jobs/{job_id}/events", response=responses(schemas.Page[schemas.Event]))
def list_events(request: HttpRequest, job_id: int, query: Query[Paging]) -> dict[str, Any]:
    """What gpufleet has to say about the job, which is never mixed into its log."""
    return query.page(lookup.open_job(request, job_id).events.all(), partial(from_row, schemas.Event))


@router.get("/jobs/{job_id}/logs", response=responses(None), openapi_extra=answers_with("text/plain"))
def get_log(request: HttpRequest, job_id: int, query: Query[LogRange]) -> Any:
    """Standard output and error, as raw bytes. `X-Log-Offset` says where they start."""
    launch, stream = query.find(request, job_id)
    size = log_files.size_of(launch.pk, stream) if launch else 0
    offset = max(0, size + query.offset) if query.offset < 0 else query.offset
    length = max(0, min(size - offset, query.limit or size))
    return StreamingHttpResponse(
        log_files.read(launch.pk, stream, offset, length) if launch else [],
        content_type="text/plain; charset=utf-8",
        headers={"Content-Length": length, "X-Log-Offset": offset, "X-Log-Size": size},
    )


@router.get("/jobs/{job_id}/logs/search", response=responses(schemas.Page[schemas.LogLine]))
def search_log(request: HttpRequest, job_id: int, query: Query[LogSearch]) -> dict[str, Any]:
    """A page covers 32 MiB at most, so it may be empty and still have a `next`."""
    launch, stream = query.find(request, job_id)
    if launch is None:
        return {"items": [], "next": None}
    lines, more = log_files.search(launch.pk, stream, query.q, int(query.cursor or 0), query.limit)
    return {"items": lines, "next": None if more is None else str(more)}


@router.get("/jobs/{job_id}/metrics", response=responses(schemas.Metrics))
def get_metrics(request: HttpRequest, job_id: int, query: Query[MetricsRange]) -> schemas.Metrics:
    """The objects that the job appended to its metrics file, in order."""
    launch = lookup.launch_of(lookup.open_job(request, job_id), query.attempt, query.node, query.rank)
    if launch is None:
        return schemas.Metrics(items=[], next=None, end="0")
    complete = launch.state == LaunchState.ENDED
    points, end, more = log_files.read_metrics(launch.pk, int(query.cursor or 0), query.limit, complete)
    return schemas.Metrics(items=points, next=str(end) if more else None, end=str(end))


@router.get("/jobs/{job_id}/examples", response=responses(schemas.DataPreview))
def get_examples(request: HttpRequest, job_id: int, query: Query[Examples]) -> schemas.DataPreview:
    """A fine-tune's first rows as its model sees them, with what was cut or skipped."""
    job = lookup.open_job(request, job_id)
    attempt = None if query.attempt is None else lookup.attempt_of(job, query.attempt)
    if (preview := examples.preview_of(job, attempt)) is None:
        raise Http404(examples.why_none(job))
    return preview


@router.get("/jobs/{job_id}/artifacts", response=responses(schemas.Page[schemas.Artifact]))
def list_artifacts(request: HttpRequest, job_id: int, query: Query[FilePage]) -> dict[str, Any]:
    found = lookup.files_of(lookup.open_job(request, job_id), query.attempt, query.checkpoint)
    return query.page(found, lambda one: from_row(schemas.Artifact, one, link=one.link * one.is_only_a_link))


@router.delete("/jobs/{job_id}/artifacts", response=responses(schemas.Job))
def delete_artifacts(request: HttpRequest, job_id: int) -> schemas.Job:
    """Delete every attempt's artifacts and the checkpoint, for good. The job must have ended."""
    retention.delete_files(lookup.manageable(request, lookup.any_job(job_id)), person(request))
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/fetch", response=responses(schemas.Job))
def fetch_kept_files(request: HttpRequest, job_id: int, query: Query[OfAttempt]) -> schemas.Job:
    """Have the files in an attempt's `kept` sent to the server. They are artifacts once that is empty."""
    user, job = member(request), lookup.open_job(request, job_id)
    if (attempt := lookup.attempt_of(job, query.attempt)) is None:
        raise Refusal(f"Job {job_id} has not run yet, so it has no files.")
    deliveries.ask_for_kept(attempt, user)
    return get_job(request, job_id)


@router.get("/jobs/{job_id}/artifacts.zip", response=responses(None), openapi_extra=_ZIP)
def get_artifacts_zip(request: HttpRequest, job_id: int, query: Query[Folder]) -> StreamingHttpResponse:
    found = lookup.files_of(lookup.open_job(request, job_id), query.attempt, query.checkpoint)
    prefix = query.folder and query.folder.rstrip("/") + "/"
    blobs = {path: sha256 for path, sha256 in found.values_list("path", "sha256") if path.startswith(prefix)}
    if not blobs:
        raise Http404(f"Job {job_id} has no such files. GET /jobs/{job_id}/artifacts lists them.")
    modes = dict.fromkeys(found.filter(executable=True).values_list("path", flat=True), 0o755)
    modes |= {one.path: stat.S_IFLNK | 0o777 for one in found.exclude(link="") if one.is_only_a_link}
    return zips.send(blobs, f"job-{job_id}.zip", modes)


@router.get("/jobs/{job_id}/artifacts/{path:path}", response=responses(None), openapi_extra=_BYTES)
def get_artifact(request: HttpRequest, job_id: int, path: str, query: Query[Files]) -> FileResponse:
    found = lookup.files_of(lookup.open_job(request, job_id), query.attempt, query.checkpoint)
    file = find(found, f"Job {job_id} has no such file. GET /jobs/{job_id}/artifacts lists them.", path=path)
    return blobs.send_blob(request, file.sha256, path.rpartition("/")[2])
