"""Jobs as the API shows them. The pages show these same objects, so the two can't disagree."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.db.models.functions import Coalesce

from fleet import rows
from fleet.accounts.models import User
from fleet.inventory.models import Gpu, Node
from fleet.jobs.models import Attempt, Decision, Job, Launch, Reservation
from fleet.jobs.planning import forecasts
from gpufleet import schemas
from gpufleet.states import JobState, LaunchState, Reason


@dataclass
class _Whereabouts:
    """Where an attempt is, or was."""

    nodes: list[Node] = field(default_factory=list)
    cards: list[tuple[Gpu, schemas.AttemptCard]] = field(default_factory=list)
    riders: set[int] = field(default_factory=set)
    preparing: bool = False


def jobs() -> QuerySet[Job]:
    return Job.objects.select_related("owner", "project", "adapter")


def show_job(job: Job, viewer: User) -> schemas.Job:
    return show_all([job], viewer)[0]


def show_jobs(ids: Sequence[int], viewer: User) -> list[schemas.Job]:
    found = jobs().in_bulk(ids)
    return show_all([found[pk] for pk in ids], viewer)


def show_all(these: Iterable[Job], viewer: User) -> list[schemas.Job]:
    """In a fixed number of queries. Django's prefetching would take several times as long."""
    found, attempts = list(these), defaultdict(list)
    every = sorted(rows.select(Attempt, job=[job.pk for job in found]), key=lambda attempt: attempt.number)
    decisions = rows.by_pk(Decision, (attempt.pk for attempt in every))
    places = _whereabouts([attempt.pk for attempt in every]) if every else {}
    for attempt in every:
        attempt.decision = decisions[attempt.pk]
        attempts[attempt.job_id].append((attempt, places[attempt.pk]))
    return [_show(job, attempts[job.pk], viewer) for job in found]


def _whereabouts(attempt_ids: list[int]) -> dict[int, _Whereabouts]:
    launches = Launch.objects.filter(attempts__in=attempt_ids)
    parts = list(
        launches.values_list("attempts", "node", "carrier", "pk", Coalesce("carrier__state", "state"))
    )
    holders = {carrier or pk for _, _, carrier, pk, _ in parts}
    held: dict[UUID, list[tuple[int, int, bool]]] = defaultdict(list)
    for holder, *row in Reservation.objects.filter(launch__in=holders).values_list(
        "launch", "gpu", "vram_mb", "whole"
    ):
        held[holder].append((row[0], row[1], bool(row[2])))
    riders: dict[UUID | None, set[int]] = defaultdict(set)
    for carrier, job_id in Launch.objects.filter(carrier__in=holders).values_list("carrier", "attempts__job"):
        riders[carrier].add(job_id)
    nodes = Node.objects.defer("reading").in_bulk({part[1] for part in parts})
    gpus = Gpu.objects.in_bulk({row[0] for some in held.values() for row in some})
    found: dict[int, _Whereabouts] = defaultdict(_Whereabouts)
    for attempt_id, node_id, carrier, pk, state in parts:
        place, node = found[attempt_id], nodes[node_id]
        place.nodes.append(node)
        place.riders |= riders[carrier]
        place.preparing |= state == LaunchState.PREPARING
        for gpu_id, vram_mb, whole in sorted(held[carrier or pk], key=lambda row: gpus[row[0]].index):
            gpu = gpus[gpu_id]
            card = schemas.AttemptCard(
                node=node.name,
                index=gpu.index,
                type=gpu.type,
                vram_mb=vram_mb or None,
                whole=whole,
                simulated=gpu.simulated,
            )
            place.cards.append((gpu, card))
    return found


def _show(job: Job, attempts: list[tuple[Attempt, _Whereabouts]], viewer: User) -> schemas.Job:
    latest, is_open = attempts[-1][0] if attempts else None, job.is_open_to(viewer)
    return schemas.Job(
        id=job.pk,
        name=job.name_for(viewer),
        project=job.project.name,
        owner=job.owner.username,
        kind=job.kind,
        paused=job.paused,
        hold=_hold(job, *attempts[-1])
        if job.is_hold and job.state == JobState.RUNNING and attempts
        else None,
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
        attempts=[_show_attempt(job, attempt, place, is_open) for attempt, place in attempts],
        placement=_placement(job, latest),
        eta=forecasts.eta_of(job, time.time(), is_open),
        adapter_id=job.adapter.pk if job.kind == "adapter" and hasattr(job, "adapter") else None,
        spec=job.spec if is_open else {},
        sweep_id=job.sweep_id,
        params=job.params if is_open else {},
        metrics=latest.metrics.get("latest", {}) if latest and is_open else {},
        memory=schemas.Memory(**job.memory) if job.memory and is_open else None,
    )


def _hold(job: Job, attempt: Attempt, place: _Whereabouts) -> schemas.Hold | None:
    if not attempt.started_at:
        return None
    attempt.job, [node], gpus = job, place.nodes, [gpu for gpu, _ in place.cards]
    idle = [since for gpu in gpus if (since := gpu.long_idle_since)]
    devices = ",".join(gpu.uuid if gpu.mig_parent else str(gpu.index) for gpu in gpus)
    return schemas.Hold(
        node=node.name,
        address=node.host or node.facts.get("hostname", ""),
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
    return schemas.Placement(**job.wait or {"summary": "It has just joined the queue."})


def _show_attempt(job: Job, attempt: Attempt, place: _Whereabouts, in_full: bool) -> schemas.Attempt:
    return schemas.Attempt(
        number=attempt.number,
        state=JobState(attempt.state),
        reason=Reason(attempt.reason) if attempt.reason else None,
        detail=attempt.detail if in_full else "",
        exit_code=attempt.exit_code,
        nodes=[node.name for node in place.nodes],
        gpus=[card for _, card in place.cards],
        simulated=attempt.simulated,
        placed_at=attempt.placed_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        peak_vram_mb=attempt.peak_vram_mb,
        peak_ram_mb=attempt.peak_ram_mb,
        setting_up=place.preparing and "environment" in job.spec and not attempt.ended_at,
        parallel=attempt.metrics.get("parallel"),
        shared_with=sorted(place.riders - {job.pk}),
    )
