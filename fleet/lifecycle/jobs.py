"""A job's states: joining the queue, going back to it, and ending."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleet.cluster import fair_share
from fleet.core import notify, sql
from fleet.core.locking import exclusive
from fleet.jobs.models import Attempt, Event, Job, Sweep
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.signals import attempt_ended
from fleet.jobs.storage import artifacts
from fleet.lifecycle import permissions, retry_policy
from gpufleet.errors import UserError
from gpufleet.states import JobState, Reason

log = logging.getLogger("fleet.jobs")
QUEUED, RUNNING = JobState.QUEUED, JobState.RUNNING
BOOKED = "booked"
ENDED_BADLY = (JobState.FAILED, JobState.CANCELLED)
AFRESH: dict[str, Any] = {"retries_used": 0, "cancel_requested": False, "avoid": {}}
NOT_ENDED: dict[str, Any] = {"reason": "", "detail": "", "exit_code": None, "ended_at": None, "wait": {}}


def record(job_id: int, kind: str, text: str) -> None:
    """Add an event to the job's history, and tell its pages."""
    sql.insert(Event(job_id=job_id, kind=kind, text=text))
    notify.changed("jobs", f"job.{job_id}")
    # Without the text, which can quote the job's own output.
    transaction.on_commit(lambda: log.info("Job %s: %s", job_id, kind, extra={"job": job_id, "event": kind}))


def record_booking(job_id: int, booking: dict[str, Any]) -> None:
    """Tell the maker of a new booking where it is, and what may make it late."""
    if booking:
        record(job_id, BOOKED, booked_on(booking))
        if booking["obstacle"]:
            warn_of_lateness(job_id, booking)


def booked_on(booking: dict[str, Any]) -> str:
    [(node, cards, *_)] = booking["place"]
    indices = ", ".join(str(index) for index, *_ in cards)
    return f"Booked on {node}" + f", card{'s' * (len(cards) > 1)} {indices}" * bool(cards) + "."


def warn_of_lateness(job_id: int, booking: dict[str, Any]) -> None:
    risk = "start late" if booking["place"] else "not start"
    moves = "It moves as soon as there is a place that is sure to be free."
    record(
        job_id,
        "warning",
        f"This booking may {risk}. {booking['obstacle']} {moves}",
    )


def enqueue(drafts: Sequence[tuple[Job, list[str]]], sweep: Sweep | None = None) -> None:
    """Save new jobs, each with notes for its owner. Parents that a whole sweep has are linked to it once."""
    with exclusive():
        afters = {tuple(job.parsed.after) for job, _ in drafts}
        for job, notes in drafts:
            job.sweep = sweep
            sql.insert(job)
            record(job.pk, "submitted", f"Submitted by {job.owner}.")
            for note in notes:
                record(job.pk, "notice", note)
            record_booking(job.pk, job.booking)
            if job.parsed.after and not (sweep and len(afters) == 1):
                job.parents.add(*job.parsed.after)
        if parents := {pk for after in afters for pk in after}:
            if sweep and len(afters) == 1:
                sweep.parents.add(*parents)
            # Under the lock, a parent that fails now is seen either here or by its own ending.
            for parent in Job.objects.filter(pk__in=parents, state__in=ENDED_BADLY):
                cancel_descendants(parent.pk, parent.state)
        notify.changed(plan=True)


def resize(job_id: int, request: dict[str, Any], memory: dict[str, Any], note: str) -> None:
    """Apply a job's memory estimate. One that has started keeps what it has."""
    with exclusive():
        if Job.objects.filter(pk=job_id, memory={}).update(memory=memory):
            Job.objects.filter(pk=job_id, state=QUEUED).update(request=request, queued_at=timezone.now())
            record(job_id, "notice", note)
            notify.changed(plan=True)


def choose_resources_again(job: Job, request: dict[str, Any]) -> None:
    """Replace a queued job's request, estimate and memory, if they differ from those stored."""
    with exclusive():
        fields = {"request": request, "estimate": job.estimate, "memory": job.memory}
        outdated = Job.objects.filter(pk=job.pk, state=QUEUED).exclude(**fields)
        if outdated.update(queued_at=timezone.now(), **fields):
            again = "Its resources were chosen again, for the nodes that there are now."
            record(job.pk, "notice", f"{again} It trains on {'a card' if request['gpus'] else 'the CPU'}.")
            notify.changed(plan=True)


def refuse(job_id: int, detail: str) -> None:
    """Fail a queued job that turns out to be unable to run."""
    with exclusive():
        if end_job(job_id, QUEUED, JobState.FAILED, Reason.SETUP_FAILED, detail):
            cancel_descendants(job_id, JobState.FAILED)


def requeue_after_node_fault(job_id: int, note: str) -> None:
    """Queue a failed job again because its node was at fault. This happens to a job once at most."""
    with exclusive():
        failed = Job.objects.filter(state=JobState.FAILED, cancel_requested=False, revived=False)
        if job := failed.filter(pk=job_id).first():
            requeue_with_descendants(
                job, note, revived=True, paused=not permissions.may_run(job.owner, job.project)
            )


def requeue_with_descendants(job: Job, note: str, **changes: Any) -> None:
    """Queue an ended job again, and with it the jobs that were cancelled for its sake."""
    requeue(job.pk, JobState(job.state), note, **NOT_ENDED, **changes)
    again, blocked_sweeps = [job], Sweep.objects.filter(parents__state__in=ENDED_BADLY)
    for parent in again:
        cancelled = parent.dependants().filter(reason=Reason.PARENT_FAILED)
        for child in cancelled.exclude(parents__state__in=ENDED_BADLY).exclude(sweep__in=blocked_sweeps):
            with contextlib.suppress(UserError):
                permissions.check_again(child)
                requeue(child.pk, JobState.CANCELLED, note, **NOT_ENDED, **AFRESH)
                again.append(child)
    notify.changed(plan=True)


def conclude(attempt: Attempt) -> None:
    """End an attempt, and then end its job or queue it again, as the retry policy says."""
    job = attempt.job
    attempt.reason = reason = Reason(attempt.reason or Reason.COMPLETED)
    if failure := job.handler.on_attempt_end(attempt):
        if reason.is_success:
            attempt.reason = reason = Reason.EXIT_CODE
            attempt.exit_code = 1
        attempt.detail = failure
        sql.update(Attempt, {"pk": attempt.pk, "state": RUNNING}, detail=failure)
    state = JobState.CANCELLED if reason == Reason.CANCELLED else JobState.FAILED
    if reason.is_success:
        state, attempt.exit_code = JobState.SUCCEEDED, 0
    attempt.ended_at = timezone.now()
    ending = {"state": state, "reason": reason, "exit_code": attempt.exit_code, "ended_at": attempt.ended_at}
    if not sql.update(Attempt, {"pk": attempt.pk, "state": RUNNING}, **ending):
        return
    fair_share.charge(attempt)
    attempt_ended.send(Attempt, attempt=attempt)
    outcome = retry_policy.outcome_of(job, attempt)
    if outcome.state == QUEUED:
        requeue(job.pk, RUNNING, f"{attempt.detail} {outcome.note}".strip(), **outcome.changes)
    elif outcome.state == JobState.SUCCEEDED:
        end_job(job.pk, RUNNING, outcome.state, *job.handler.on_success(attempt), 0)
        _wake_dependants(job)
        artifacts.drop_checkpoints(job.pk)
    else:
        reason = Reason.CANCELLED if outcome.state == JobState.CANCELLED else reason
        end_job(job.pk, RUNNING, outcome.state, reason, attempt.detail, attempt.exit_code)
        cancel_descendants(job.pk, outcome.state)
    notify.changed(plan=True)


def _wake_dependants(job: Job) -> None:
    """Tell the jobs that wait for one that has succeeded. A sweep is told only after its last parent."""
    links = sql.values(Job, "children__id", "child_sweeps__id", pk=job.pk)
    children = {child for child, _ in links if child}
    if sweeps := {sweep for _, sweep in links if sweep}:
        waiting = Sweep.objects.filter(pk__in=sweeps, parents__state__in=[*ACTIVE, *ENDED_BADLY])
        children |= set(sql.column(Job, "pk", sweep=sweeps - set(waiting.values_list("pk", flat=True))))
    for child_id in sorted(children):
        if sql.update(Job, {"pk": child_id, "state": QUEUED}, queued_at=timezone.now()):
            record(child_id, "notice", f"Job {job.pk}, which it runs after, has succeeded.")


def requeue(job_id: int, was: JobState, note: str, **changes: Any) -> None:
    unchanged = Job.objects.filter(pk=job_id, state=was)
    if unchanged.update(state=QUEUED, queued_at=timezone.now(), forecast={}, **{"detail": ""} | changes):
        record(job_id, "requeued", note)


def end_job(
    job_id: int, was: JobState, state: JobState, reason: Reason, detail: str, exit_code: int | None = None
) -> bool:
    """End a job that is still in the state `was`. Return whether it was."""
    ending = {"reason": reason, "detail": detail, "exit_code": exit_code, "ended_at": timezone.now()}
    cleared = {"forecast": {}, "wait": {}, "paused": False, "booking": {}}
    moved = sql.update(Job, {"pk": job_id, "state": was}, state=state, **ending, **cleared)
    if moved:
        record(job_id, state, detail or "Succeeded.")
        notify.changed(plan=True)
    return bool(moved)


def cancel_descendants(job_id: int, state: str) -> None:
    """Cancel the queued jobs that run after one that has ended badly, and those after them."""
    ended_badly = [(job_id, state)]
    for parent_id, ended_as in ended_badly:
        fate = "failed" if ended_as == JobState.FAILED else "was cancelled"
        detail = f"It was to run after job {parent_id}, which {fate}."
        for child_id in Job(pk=parent_id).dependants().filter(state=QUEUED).values_list("pk", flat=True):
            if end_job(child_id, QUEUED, JobState.CANCELLED, Reason.PARENT_FAILED, detail):
                ended_badly.append((child_id, JobState.CANCELLED))
