"""A job: joining the queue, going back to it, and ending."""

import logging
from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleet.adapters import registry
from fleet.cluster import fair_share
from fleet.core import notify, sql
from fleet.core.locking import exclusive
from fleet.jobs.models import Attempt, Event, Job
from fleet.jobs.storage import artifacts
from fleet.lifecycle import retry_policy
from fleet.reports import daily_usage
from gpufleet.states import JobState, Reason

log = logging.getLogger("fleet.jobs")
QUEUED, RUNNING = JobState.QUEUED, JobState.RUNNING
NOT_ENDED: dict[str, Any] = {"reason": "", "detail": "", "exit_code": None, "ended_at": None, "wait": {}}


def record(job_id: int, kind: str, text: str) -> None:
    sql.insert(Event(job_id=job_id, kind=kind, text=text))
    notify.changed("jobs", f"job.{job_id}")
    # Without the text, which can quote the job's own output.
    transaction.on_commit(lambda: log.info("Job %s: %s", job_id, kind, extra={"job": job_id, "event": kind}))


def enqueue(job: Job, parent_ids: Sequence[int], notes: Sequence[str]) -> None:
    with exclusive():
        sql.insert(job)
        record(job.pk, "submitted", f"Submitted by {job.owner}.")
        for note in notes:
            record(job.pk, "notice", note)
        if parent_ids:
            job.parents.set(parent_ids)
            # Under the lock, a parent that fails now is seen either here or by its own ending.
            for parent in job.parents.filter(state__in=[JobState.FAILED, JobState.CANCELLED]):
                cancel_descendants(parent)
            job.refresh_from_db()
        notify.changed(plan=True)


def resize(job_id: int, request: dict[str, Any], memory: dict[str, Any], note: str) -> None:
    """Its memory estimate has come. A job that has started keeps what it has."""
    with exclusive():
        if Job.objects.filter(pk=job_id, memory={}).update(memory=memory):
            Job.objects.filter(pk=job_id, state=QUEUED).update(request=request, queued_at=timezone.now())
            record(job_id, "notice", note)
            notify.changed(plan=True)


def reoutline(job: Job, request: dict[str, Any]) -> None:
    with exclusive():
        fields = {"request": request, "estimate": job.estimate, "memory": job.memory}
        if (
            Job.objects.filter(pk=job.pk, state=QUEUED)
            .exclude(**fields)
            .update(queued_at=timezone.now(), **fields)
        ):
            again = "Its resources were chosen again, for the nodes that there are now."
            record(job.pk, "notice", f"{again} It trains on {'a card' if request['gpus'] else 'the CPU'}.")
            notify.changed(plan=True)


def refuse(job_id: int, detail: str) -> None:
    """A queued job turns out to fit no node."""
    with exclusive():
        if end_job(job_id, QUEUED, JobState.FAILED, Reason.SETUP_FAILED, detail):
            cancel_descendants(Job.objects.get(pk=job_id))


def revive(job_id: int, note: str) -> None:
    """Queue a failed job again because its node was at fault. This happens to a job once at most."""
    with exclusive():
        if Job.objects.filter(
            pk=job_id, state=JobState.FAILED, cancel_requested=False, revived=False
        ).exists():
            requeue(job_id, JobState.FAILED, note, revived=True, **NOT_ENDED)
            notify.changed(plan=True)


def conclude(attempt: Attempt) -> None:
    job = attempt.job
    if not attempt.reason:
        attempt.reason = Reason.COMPLETED
    reason = Reason(attempt.reason)
    state = JobState.CANCELLED if reason == Reason.CANCELLED else JobState.FAILED
    if reason.is_success:
        state, attempt.exit_code = JobState.SUCCEEDED, 0
    attempt.ended_at = timezone.now()
    ending = {"state": state, "reason": reason, "exit_code": attempt.exit_code, "ended_at": attempt.ended_at}
    if not sql.update(Attempt, {"pk": attempt.pk, "state": RUNNING}, **ending):
        return
    fair_share.charge(attempt)
    daily_usage.enter(attempt)
    outcome = retry_policy.outcome_of(job, attempt)
    if outcome.state == QUEUED:
        requeue(job.pk, RUNNING, f"{attempt.detail} {outcome.note}".strip(), **outcome.changes)
    elif outcome.state == JobState.SUCCEEDED:
        detail = attempt.detail
        if job.parsed.kind == "adapter":
            stopped_early, detail = registry.register(attempt)
            reason = Reason.STOPPED_EARLY if stopped_early else reason
        end_job(job.pk, RUNNING, outcome.state, reason, detail, 0)
        for child_id in sql.column(Job.parents.through, "from_job", to_job=job.pk):
            if sql.update(Job, {"pk": child_id, "state": QUEUED}, queued_at=timezone.now()):
                record(child_id, "notice", f"Job {job.pk}, which it runs after, has succeeded.")
        artifacts.drop_checkpoints(job.pk)
    else:
        reason = Reason.CANCELLED if outcome.state == JobState.CANCELLED else reason
        end_job(job.pk, RUNNING, outcome.state, reason, attempt.detail, attempt.exit_code)
        job.state = outcome.state
        cancel_descendants(job)
    notify.changed(plan=True)


def requeue(job_id: int, was: JobState, note: str, **changes: Any) -> None:
    if Job.objects.filter(pk=job_id, state=was).update(
        state=QUEUED, queued_at=timezone.now(), forecast={}, **changes
    ):
        record(job_id, "requeued", note)


def end_job(
    job_id: int, was: JobState, state: JobState, reason: Reason, detail: str, exit_code: int | None = None
) -> bool:
    moved = sql.update(
        Job,
        {"pk": job_id, "state": was},
        state=state,
        reason=reason,
        detail=detail,
        exit_code=exit_code,
        ended_at=timezone.now(),
        forecast={},
        wait={},
        paused=False,
    )
    if moved:
        record(job_id, state, detail or "Succeeded.")
        notify.changed(plan=True)
    return bool(moved)


def cancel_descendants(job: Job) -> None:
    ended_badly = [(job.pk, job.state)]
    for parent_id, state in ended_badly:
        fate = "failed" if state == JobState.FAILED else "was cancelled"
        detail = f"It was to run after job {parent_id}, which {fate}."
        for child_id in Job.objects.filter(parents=parent_id, state=QUEUED).values_list("pk", flat=True):
            if end_job(child_id, QUEUED, JobState.CANCELLED, Reason.PARENT_FAILED, detail):
                ended_badly.append((child_id, JobState.CANCELLED))
