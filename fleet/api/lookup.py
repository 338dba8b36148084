"""Finding the job, attempt and launch that a request names, and checking the caller's access."""

from typing import TypeVar

from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest

from fleet.accounts.auth import member, person
from fleet.jobs.models import Artifact, Attempt, Job, Launch, Sweep
from fleet.jobs.storage.artifacts import CHECKPOINT, LISTED
from fleet.serializers import job_serializer
from gpufleet.fields import MAX_ID

Row = TypeVar("Row", Job, Sweep)


def any_job(job_id: int) -> Job:
    """Return the job, whoever owns it, or raise `Http404`."""
    if not (found := 0 < job_id <= MAX_ID and job_serializer.load([job_id])):
        raise Http404(f"There is no job {job_id}. `gpufleet jobs` lists them.")
    return found[0]


def open_job(request: HttpRequest, job_id: int) -> Job:
    """Return the job if the caller may read it."""
    return readable(request, any_job(job_id))


def readable(request: HttpRequest, row: Row) -> Row:
    return _checked(request, row, row.is_open_to(person(request)), f"Ask to join project {row.project}.")


def manageable(request: HttpRequest, row: Row) -> Row:
    return _checked(request, row, row.is_managed_by(member(request)), "Ask them, or an admin of its project.")


def owned(request: HttpRequest, row: Row) -> Row:
    return _checked(
        request, row, row.is_owned_by(member(request)), "Only they, or an admin, can run it again."
    )


def _checked(request: HttpRequest, row: Row, allowed: bool, remedy: str) -> Row:
    if not allowed and (only := person(request).only_project) not in ("", row.project.name):
        raise PermissionDenied(f"This token reaches only the jobs of project {only}. Use another.")
    if not allowed:
        raise PermissionDenied(f"{type(row).__name__} {row.pk} belongs to {row.owner}. {remedy}")
    return row


def attempt_of(job: Job, number: int | None) -> Attempt | None:
    """Return the attempt with this number; by default the latest, or None if there is none yet."""
    if number is None:
        return job.latest
    for attempt in job.attempts.all():
        if attempt.number == number:
            return attempt
    raise Http404(f"attempt: job {job.pk} has had {len(job.attempts.all())}, so there is no attempt {number}")


def launch_of(job: Job, number: int | None, node: str | None, rank: int | None = None) -> Launch | None:
    """Return the attempt's launch on this node, or with this rank; by default, its first."""
    attempt = attempt_of(job, number)
    launches = list(attempt.launches.all()) if attempt else []
    # A node that an elastic job lost and got back has had two launches.
    for launch in reversed(launches) if node else launches:
        if rank in (None, launch.rank) and (not node or launch.node.name.lower() == node.lower()):
            return launch
    if launches:
        names = ", ".join(f"{launch.node.name} (rank {launch.rank})" for launch in launches)
        raise Http404(f"{'node' if rank is None else 'rank'}: {attempt} ran on {names}; name one of those")
    return None


def files_of(job: Job, number: int | None, checkpoint: bool = False) -> QuerySet[Artifact]:
    """Find an attempt's artifacts, by default the latest's; or the checkpoint, whichever attempt saved it."""
    if checkpoint and number is None:
        return Artifact.objects.filter(launch__attempts__job=job, area=CHECKPOINT)
    attempt = attempt_of(job, number)
    launches = [launch.pk for launch in attempt.launches.all()] if attempt else []
    return Artifact.objects.filter(launch__in=launches, area__in=[CHECKPOINT] if checkpoint else LISTED)
