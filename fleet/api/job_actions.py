"""The routes that act on an existing job. Each returns the job's new state."""

from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Header, Router, Status
from pydantic import Field

from fleet import editing, lifecycle, submission
from fleet.accounts.auth import member, person
from fleet.api import lookup
from fleet.api.jobs import Once, get_job
from fleet.core.pagination import responses
from fleet.jobs.models import Job
from gpufleet import jobfile, schemas
from gpufleet.fields import AS_LIST, Count, Seconds, Strict, Text
from gpufleet.spec import JobSpec

router = Router(tags=["jobs"])
_JOB = responses(schemas.Job)


class Priority(Strict):
    priority: Count = Field(ge=0, le=100)


class Extension(Strict):
    by: Seconds


class Rerun(Strict):
    changes: dict[Text, Any] = Field(
        {}, description="Keys may be dotted, as resources.vram. Null removes one."
    )


class Retry(Strict):
    fresh: bool = Field(False, description="Start with neither its checkpoint nor its working folder.")
    without: Annotated[list[Text], AS_LIST] = Field(
        [], max_length=100, description="Saved files or folders to leave out, such as workdir/out/step-90."
    )


_UNCHANGED, _AS_IT_WAS = Rerun(), Retry()


def _managed(request: HttpRequest, job_id: int) -> Job:
    return lookup.manageable(request, lookup.any_job(job_id))


@router.post("/jobs/{job_id}/cancel", response=_JOB)
def cancel_job(request: HttpRequest, job_id: int) -> schemas.Job:
    """A running job shows as cancelled once its processes are gone. An ended job stays as it is."""
    lifecycle.cancel(_managed(request, job_id), person(request))
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/pause", response=_JOB)
def pause_job(request: HttpRequest, job_id: int) -> schemas.Job:
    """Keep a queued job from starting."""
    lifecycle.set_paused(_managed(request, job_id), person(request), True)
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/resume", response=_JOB)
def resume_job(request: HttpRequest, job_id: int) -> schemas.Job:
    editing.resume(_managed(request, job_id), person(request))
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/priority", response=_JOB)
def set_priority(request: HttpRequest, job_id: int, body: Priority) -> schemas.Job:
    lifecycle.set_priority(_managed(request, job_id), person(request), body.priority)
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/retry", response=_JOB)
def retry_job(request: HttpRequest, job_id: int, body: Retry = _AS_IT_WAS) -> schemas.Job:
    """Queue a failed or cancelled job again. It goes on from what it saved."""
    lifecycle.retry(lookup.owned(request, lookup.any_job(job_id)), person(request), body.fresh, body.without)
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/rerun", response=responses(schemas.Job, 201))
def rerun_job(
    request: HttpRequest, job_id: int, headers: Header[Once], body: Rerun = _UNCHANGED
) -> Status[schemas.Job]:
    """A new job of yours like this one, with the same frozen code."""
    user, old = member(request), lookup.open_job(request, job_id)
    job = submission.submit(user, JobSpec.parse(jobfile.with_changes(old.spec, body.changes)), headers.key)
    return Status(201, get_job(request, job.pk))


@router.post("/jobs/{job_id}/extend", response=_JOB)
def extend_hold(request: HttpRequest, job_id: int, body: Extension) -> schemas.Job:
    editing.extend(_managed(request, job_id), person(request), body.by)
    return get_job(request, job_id)


@router.post("/jobs/{job_id}/release", response=_JOB)
def release_hold(request: HttpRequest, job_id: int) -> schemas.Job:
    lifecycle.release(_managed(request, job_id), person(request))
    return get_job(request, job_id)
