"""What a person does to a job after submitting it."""

from collections.abc import Sequence

from django.utils import timezone

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import sql
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.storage import resuming
from fleet.lifecycle import jobs, permissions
from fleet.lifecycle.jobs import AFRESH, ENDED_BADLY, QUEUED, RUNNING, record
from fleet.lifecycle.launches import stop, unassign
from gpufleet.states import JobState, LaunchState, Reason
from gpufleet.units import MAX_DURATION_S, exact_duration, show_duration

CANCELLED_AT_ONCE = 100


def _note(job: Job, by: User, did: str) -> None:
    record(job.pk, "notice", f"{did} by {by}.")
    audit.record(by, f"Job {job.pk}: {did}")
    nodes = Launch.objects.holding().filter(attempts__job=job).values_list("node", flat=True)
    invalidation.touch(*nodes, plan=True)


def cancel(job: Job, by: User) -> None:
    """Cancel a job. A running one ends once its processes are gone, and an ended one stays as it is."""
    detail = f"Cancelled by {by}."
    with exclusive():
        running = Job.objects.filter(pk=job.pk, state=RUNNING, cancel_requested=False)
        if jobs.end_job(job.pk, QUEUED, JobState.CANCELLED, Reason.CANCELLED, detail):
            jobs.cancel_descendants(job.pk, JobState.CANCELLED)
        elif running.update(cancel_requested=True):
            stop(job.pk, Reason.CANCELLED, detail)
        else:
            return
        audit.record(by, f"Cancelled job {job.pk}")


def cancel_all(found: Sequence[Job], by: User) -> None:
    """Cancel many jobs, a few under each lock. The queued go first, or they would take the freed room."""
    queued = set(sql.column(Job, "pk", pk=[job.pk for job in found], state=QUEUED))
    in_order = sorted(found, key=lambda job: job.pk not in queued)
    for at in range(0, len(in_order), CANCELLED_AT_ONCE):
        with exclusive():
            for job in in_order[at : at + CANCELLED_AT_ONCE]:
                cancel(job, by)


def set_paused(job: Job, by: User, paused: bool) -> None:
    with exclusive():
        job.refresh_from_db()
        if job.paused == paused:
            return
        if not (paused or by.is_superuser or permissions.may_run(job.owner, job.project)):
            cause = f"{job.owner} may no longer run jobs in project {job.project}"
            raise Refusal(f"Job {job.pk} stays paused, as {cause}. An admin can resume it.")
        queued = Job.objects.filter(pk=job.pk, state__in=[QUEUED] if paused else ACTIVE)
        if not queued.update(paused=paused, queued_at=timezone.now(), forecast={}):
            raise Refusal(f"Job {job.pk} is {job.state}. Only a queued job can be paused.")
        _note(job, by, "Paused" if paused else "Resumed")


def pause_queue() -> int:
    """Pause every job after a restore. One that was running goes on if it still is, but won't start again."""
    with exclusive():
        ids = list(Job.objects.filter(state__in=ACTIVE, paused=False).values_list("pk", flat=True))
        Job.objects.filter(state__in=ACTIVE).update(paused=True, forecast={})
        for job_id in ids:
            record(job_id, "notice", "Paused, as it may have run since the backup that was restored.")
        for launch in Launch.objects.filter(state=LaunchState.PENDING).order_by("base_key"):
            unassign(launch, Reason.HANDED_BACK, "It had not started when the backup was made.")
    return len(ids)


def set_priority(job: Job, by: User, priority: int) -> None:
    """Change an active job's priority. Only raising it is held to the person's limit."""
    with exclusive():
        job.refresh_from_db()
        if not job.active:
            raise Refusal(f"Job {job.pk} has ended, so its priority no longer counts.")
        if priority > job.priority:
            permissions.check_priority(by, priority)
        if priority != job.priority:
            Job.objects.filter(pk=job.pk).update(priority=priority)
            _note(job, by, f"Priority changed from {job.priority} to {priority}")


def retry(job: Job, by: User, fresh: bool = False, without: Sequence[str] = ()) -> None:
    """Queue a failed or cancelled job again, with fresh retries and the jobs cancelled for its sake."""
    with exclusive():
        job.refresh_from_db()
        permissions.check_again(job)
        if job.state not in ENDED_BADLY:
            raise Refusal(f"Job {job.pk} has not failed. Try `gpufleet rerun`.")
        if parent := Job.objects.filter(pk__in=job.parsed.after, state__in=ENDED_BADLY).first():
            raise Refusal(f"Job {job.pk} runs after job {parent.pk}, which did not succeed. Retry that one.")
        audit.record(by, f"Retried job {job.pk}")
        left_out = resuming.leaving_out(job, fresh, list(without))
        how = ", to start fresh" if fresh else f", without {', '.join(without)}" if without else ""
        jobs.requeue_with_descendants(job, f"Queued again by {by}{how}.", left_out=left_out, **AFRESH)


def release(job: Job, by: User) -> None:
    """End a hold, whether it has begun or not."""
    with exclusive():
        _reload_hold(job)
        if job.state == QUEUED:
            cancel(job, by)
        elif job.state == RUNNING:
            stop(job.pk, Reason.RELEASED, f"Released by {by}.")
            audit.record(by, f"Released hold {job.pk}")


def extend(job: Job, by: User, more_s: float) -> None:
    """Add `more_s` to a hold's time limit."""
    with exclusive():
        _reload_hold(job)
        attempt, limit_s = job.latest, min((job.parsed.time_limit or 0) + more_s, MAX_DURATION_S)
        if not job.active or (attempt and attempt.launches.holding().exclude(stop_reason="").exists()):
            raise Refusal(f"Hold {job.pk} is over. `gpufleet reserve` queues for another.")
        since = attempt.started_at if attempt and job.state == RUNNING else None
        used_s = (timezone.now() - since).total_seconds() if since else 0
        permissions.check_time_held(by, "by", limit_s - used_s)
        spec = {**job.spec, "time_limit": exact_duration(limit_s)}
        Job.objects.filter(pk=job.pk).update(spec=spec, queued_at=timezone.now())
        _note(job, by, f"Extended to {show_duration(limit_s)} in all")


def _reload_hold(job: Job) -> None:
    job.refresh_from_db()
    job.__dict__.pop("parsed", None)
    if job.handler.runs_code:
        raise Refusal(f"Job {job.pk} is no hold. `gpufleet cancel {job.pk}` stops it.")
