"""Jobs as the API shows them. The pages show these same objects, so the two can't disagree."""

import time
from collections.abc import Sequence
from typing import Any

from django.db.models import Prefetch, QuerySet

from fleet.accounts.models import User
from fleet.jobs.models import Attempt, Job, Launch, Reservation
from fleet.jobs.planning import forecasts
from gpufleet import schemas
from gpufleet.states import JobState, LaunchState, Reason


def jobs() -> QuerySet[Job]:
    """With all that `show_job` reads, so that a list takes a fixed number of queries."""
    held = Reservation.objects.select_related("gpu")
    return Job.objects.select_related("owner", "project", "adapter").prefetch_related(
        Prefetch("attempts", Attempt.objects.select_related("decision")),
        Prefetch("attempts__launches", Launch.objects.select_related("node").defer("node__reading")),
        Prefetch("attempts__launches__reservations", held),
        Prefetch("attempts__launches__carrier__reservations", held),
        "attempts__launches__carrier__riders__attempts",
    )


def show_jobs(ids: Sequence[int], viewer: User) -> list[schemas.Job]:
    found = jobs().in_bulk(ids)
    return [show_job(found[pk], viewer) for pk in ids]


def show_job(job: Job, viewer: User) -> schemas.Job:
    latest, is_open = job.latest, job.is_open_to(viewer)
    return schemas.Job(
        id=job.pk,
        name=job.name_for(viewer),
        project=job.project.name,
        owner=job.owner.username,
        kind=job.kind,
        paused=job.paused,
        hold=_hold(job),
        state=JobState(job.state),
        reason=Reason(job.reason) if job.reason else None,
        detail=job.detail if is_open else "",
        exit_code=job.exit_code,
        priority=job.priority,
        cancel_requested=job.cancel_requested,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        progress=show_progress(job.state, latest.progress if latest else {}),
        attempts=[_show_attempt(attempt, is_open) for attempt in job.attempts.all()],
        placement=_placement(job, latest),
        eta=forecasts.eta_of(job, time.time(), is_open),
        adapter_id=job.adapter.pk if hasattr(job, "adapter") else None,
        spec=job.spec if is_open else {},
        sweep_id=job.sweep_id,
        params=job.params if is_open else {},
        metrics=latest.metrics.get("latest", {}) if latest and is_open else {},
        memory=schemas.Memory(**job.memory) if job.memory and is_open else None,
    )


def _hold(job: Job) -> schemas.Hold | None:
    attempt = job.latest
    if not (job.is_hold and job.state == JobState.RUNNING and attempt and attempt.started_at):
        return None
    [launch] = attempt.launches.all()
    gpus = sorted((held.gpu for held in launch.reservations.all()), key=lambda gpu: gpu.index)
    idle = [since for gpu in gpus if (since := gpu.long_idle_since)]
    devices = ",".join(gpu.uuid if gpu.mig_parent else str(gpu.index) for gpu in gpus)
    return schemas.Hold(
        node=launch.node.name,
        address=launch.node.host or launch.node.facts.get("hostname", ""),
        variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": devices},
        expires_at=attempt.deadline,
        idle_since=max(idle) if idle and len(idle) == len(gpus) else None,
    )


def show_progress(state: str, known: dict[str, Any]) -> schemas.Progress | None:
    if not known or state == JobState.QUEUED:
        return None
    return schemas.Progress(step=known["done"], total_steps=known["total"])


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
        setting_up=bool(
            attempt.job.spec.get("environment")
            and not attempt.ended_at
            and any(launch.holder.state == LaunchState.PREPARING for launch in launches)
        ),
        parallel=attempt.metrics.get("parallel"),
        shared_with=sorted(
            {rider.attempt.job_id for one in launches if one.carrier for rider in one.carrier.riders.all()}
            - {attempt.job_id}
        ),
    )
