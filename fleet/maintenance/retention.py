"""Deleting files that have outlived the GPUFLEET_KEEP_* settings. Rows of jobs, metrics and adapters stay."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet import lifecycle
from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import blobs, resumable
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.jobs.kind import KINDS, kind_named
from fleet.jobs.models import Artifact, Job, Launch, Upload
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.storage import artifacts, log_files
from gpufleet.spec import upload_digest
from gpufleet.states import LaunchState
from gpufleet.units import show_duration

# So that the lock is never held for long.
AT_ONCE = 50


def apply(now: datetime | None = None) -> None:
    now = now or timezone.now()
    for keep_s, expire in (
        (settings.KEEP_LOGS_S, _expire_logs),
        (settings.KEEP_CHECKPOINTS_S, _expire_checkpoints),
        (settings.KEEP_ARTIFACTS_S, _expire_artifacts),
        (settings.KEEP_UPLOADS_S, _expire_uploads),
    ):
        if keep_s is not None:
            expire(now - timedelta(seconds=keep_s), f"after {show_duration(keep_s)}")
    artifacts.delete_put_off()
    resumable.expire()
    SessionStore.clear_expired()


def _batches(old: QuerySet[Any], key: str = "pk", at_once: int = AT_ONCE) -> Iterator[list[Any]]:
    """Yield the rows' keys in batches. Filter each again under the lock, as a job may have been retried."""
    ids = list(old.order_by().values_list(key, flat=True).distinct())
    return (ids[at : at + at_once] for at in range(0, len(ids), at_once))


def _expire_logs(before: datetime, when: str) -> None:
    is_old = Q(attempts__job__ended_at__lt=before) | (Q(exited_at__lt=before) & ~Q(base_key=""))
    old = Launch.objects.filter(is_old, state=LaunchState.ENDED, log_deleted=False)
    for batch in _batches(old):
        with exclusive(), blobs.deleting() as may_delete:
            if not may_delete:
                continue
            found = list(old.filter(pk__in=batch).values_list("pk", "attempts__job"))
            Launch.objects.filter(pk__in=[pk for pk, _ in found]).update(log_deleted=True)
            with_log = {job_id for pk, job_id in found if log_files.size_of(pk, "log")}
            _add_notice(with_log, f"Its log was deleted {when}.")
            for pk, _ in found:
                log_files.path_of(pk, "log").unlink(missing_ok=True)
                log_files.path_of(pk, "setup").unlink(missing_ok=True)


def _expire_checkpoints(before: datetime, when: str) -> None:
    old = Artifact.objects.filter(launch__attempts__job__ended_at__lt=before)
    notice = f"Its checkpoint was deleted {when}, so a retry starts afresh."
    _drop(old.exclude(area__in=artifacts.RESULTS), notice)


def _needed_jobs() -> QuerySet[Job]:
    """Find the jobs whose results an active job will read, or that their kind keeps."""
    active_sweeps = Job.objects.filter(state__in=ACTIVE).values("sweep")
    spared = Q(children__state__in=ACTIVE) | Q(child_sweeps__in=active_sweeps)
    for kind in KINDS:
        spared |= kind_named(kind).keeps_results
    return Job.objects.filter(spared)


def delete_files(job: Job, by: User) -> None:
    """Delete an ended job's artifacts and checkpoint, and forget what it left on its hosts."""
    with exclusive():
        _check_not_needed(job)
        _add_notice([job.pk], f"Its files were deleted by {by}.")
        audit.record(by, f"Deleted the files of job {job.pk}")
        Launch.objects.filter(attempts__job=job).update(sealed={}, kept={}, files_deleted=True)
        batches = _batches(
            Artifact.objects.filter(launch__attempts__job=job), at_once=artifacts.DELETED_AT_ONCE
        )
    for batch in batches:
        with exclusive():
            artifacts.drop(Artifact.objects.filter(pk__in=batch))


def _check_not_needed(job: Job) -> None:
    if Job.objects.filter(pk=job.pk, state__in=ACTIVE).exists():
        raise Refusal(f"Job {job.pk} has not ended. Cancel it first.")
    if reader := job.dependants().filter(state__in=ACTIVE).first():
        raise Refusal(f"Job {reader.pk} is to read the files of job {job.pk}. Wait for it, or cancel it.")
    if _needed_jobs().filter(pk=job.pk).exists():
        raise Refusal(f"The files of job {job.pk} are a registered adapter, which is never deleted.")


def _expire_artifacts(before: datetime, when: str) -> None:
    old = Job.objects.filter(ended_at__lt=before).exclude(pk__in=_needed_jobs().values("pk"))
    results = Artifact.objects.filter(launch__attempts__job__in=old, area__in=artifacts.RESULTS)
    _drop(results, f"Its files were deleted {when}.")


def _drop(old: QuerySet[Artifact], notice: str) -> None:
    for batch in _batches(old, "launch__attempts__job"):
        with exclusive():
            found = old.filter(launch__attempts__job__in=batch)
            _add_notice(set(found.values_list("launch__attempts__job", flat=True)) & set(batch), notice)
            listed = found.filter(area__in=artifacts.LISTED).values("launch")
            Launch.objects.filter(pk__in=listed).update(sealed={}, files_deleted=True)
            artifacts.drop(found)


def _expire_uploads(before: datetime, _: str) -> None:
    """Delete old uploads that no recent job names. A job that is queued meanwhile renews `used_at`."""
    old = Upload.objects.filter(used_at__lt=before)
    if not old.exists():
        return
    recent = Job.objects.filter(Q(state__in=ACTIVE) | Q(ended_at__gte=before))
    lookups = [f"spec__{setting}" for kind in KINDS for setting in kind_named(kind).upload_settings]
    rows = recent.values_list("spec__code", *lookups).iterator()
    named = (value if isinstance(value, list) else [value] for row in rows for value in row)
    needed = {upload_digest(str(reference)) for references in named for reference in references}
    for batch in _batches(old):
        with exclusive():
            old.filter(pk__in=set(batch) - needed).delete()
        artifacts.delete_unused(set(batch) - needed)


def _add_notice(job_ids: Iterable[int | None], notice: str) -> None:
    for job_id in filter(None, job_ids):
        lifecycle.record(job_id, "notice", notice)
