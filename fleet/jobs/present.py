"""Jobs as the API shows them. The pages show these same objects, so the two can't disagree."""

import time

from django.db.models import QuerySet

from fleet.accounts.models import User
from fleet.jobs.models import Attempt, Job
from fleet.jobs.planning import forecasts
from gpufleet import schemas
from gpufleet.states import JobState, Reason


def jobs() -> QuerySet[Job]:
    """With all that `show_job` reads, so that a list takes a fixed number of queries."""
    return Job.objects.select_related("owner", "project", "adapter").prefetch_related(
        "attempts__decision",
        "attempts__launches__node",
        "attempts__launches__reservations__gpu",
        "attempts__launches__carrier__reservations__gpu",
        "attempts__launches__carrier__riders__attempts",
    )


def show_job(job: Job, viewer: User) -> schemas.Job:
    latest, is_open = job.latest, job.is_open_to(viewer)
    return schemas.Job(
        id=job.pk,
        name=job.name_for(viewer),
        project=job.project.name,
        owner=job.owner.username,
        kind=job.spec.get("kind", "command"),
        state=JobState(job.state),
        reason=Reason(job.reason) if job.reason else None,
        detail=job.detail if is_open else "",
        exit_code=job.exit_code,
        priority=job.priority,
        cancel_requested=job.cancel_requested,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        progress=progress_of(job),
        attempts=[_show_attempt(attempt, is_open) for attempt in job.attempts.all()],
        placement=_placement(job, latest),
        eta=forecasts.eta_of(job, time.time()),
        adapter_id=job.adapter.pk if hasattr(job, "adapter") else None,
        spec=job.spec if is_open else {},
        sweep_id=job.sweep_id,
        params=job.params if is_open else {},
        metrics=latest.metrics.get("latest", {}) if latest and is_open else {},
        memory=schemas.Memory(**job.memory) if job.memory and is_open else None,
    )


def progress_of(job: Job) -> schemas.Progress | None:
    known = job.latest.progress if job.latest and job.state != JobState.QUEUED else None
    return schemas.Progress(step=known["done"], total_steps=known["total"]) if known else None


def _placement(job: Job, latest: Attempt | None) -> schemas.Placement:
    if latest and job.state != JobState.QUEUED:
        return schemas.Placement(**latest.decision.placement)
    if not job.active:
        return schemas.Placement(summary="It ended before it was placed.")
    return (
        schemas.Placement(**job.wait)
        if job.wait
        else schemas.Placement(summary="It has just joined the queue.")
    )


def _show_attempt(attempt: Attempt, in_full: bool) -> schemas.Attempt:
    launches = attempt.launches.all()
    return schemas.Attempt(
        number=attempt.number,
        state=JobState(attempt.state),
        reason=Reason(attempt.reason) if attempt.reason else None,
        detail=attempt.detail if in_full else "",
        exit_code=attempt.exit_code,
        nodes=[launch.node.name for launch in launches],
        gpus=[
            schemas.AttemptCard(
                node=launch.node.name,
                index=reservation.gpu.index,
                type=reservation.gpu.type,
                vram_mb=reservation.vram_mb or None,
                whole=reservation.whole,
                simulated=reservation.gpu.simulated,
            )
            for launch in launches
            for reservation in launch.holder.reservations.all()
        ],
        simulated=attempt.simulated,
        placed_at=attempt.placed_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        peak_vram_mb=attempt.peak_vram_mb,
        peak_ram_mb=attempt.peak_ram_mb,
        parallel=attempt.metrics.get("parallel"),
        shared_with=sorted(
            {rider.attempt.job_id for one in launches if one.carrier for rider in one.carrier.riders.all()}
            - {attempt.job_id}
        ),
    )
