"""Jobs as the API shows them. The pages show these same objects, so the two can't disagree."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any
from uuid import UUID

from fleet.accounts.models import User
from fleet.adapters.models import Adapter
from fleet.core import sql
from fleet.inventory.models import Gpu, Node
from fleet.jobs.models import Attempt, Decision, Job, Launch, Project, Reservation
from fleet.jobs.models.jobs import attach_owners
from fleet.planning import forecasts
from gpufleet import schemas
from gpufleet.states import JobState, LaunchState, Reason


@dataclass
class _Whereabouts:
    """Where an attempt is, or was."""

    nodes: list[str] = field(default_factory=list)
    cards: list[tuple[Gpu, schemas.AttemptCard]] = field(default_factory=list)
    attached_launches: set[int] = field(default_factory=set)
    preparing: bool = False


def load(ids: Sequence[int]) -> list[Job]:
    """Those that exist, in order, with their owners and projects."""
    found = sql.by_pk(Job, ids)
    attach_owners(found.values())
    projects = sql.by_pk(Project, (job.project_id for job in found.values()))
    for job in found.values():
        job.project = projects[job.project_id]
    return [found[pk] for pk in ids if pk in found]


def show_job(job: Job, viewer: User) -> schemas.Job:
    return show_all([job], viewer)[0]


def show_rows(ids: Sequence[int], viewer: User) -> list[schemas.Job]:
    """For a table, which has no use for the candidates of a placement."""
    return show_all(load(ids), viewer, with_candidates=False)


def show_all(found: list[Job], viewer: User, with_candidates: bool = True) -> list[schemas.Job]:
    """In a fixed number of queries. Django's prefetching would take several times as long."""
    attempts = defaultdict(list)
    every = sorted(sql.select(Attempt, job=[job.pk for job in found]), key=lambda attempt: attempt.number)
    places = _whereabouts([attempt.pk for attempt in every])
    for attempt in every:
        attempts[attempt.job_id].append((attempt, places[attempt.pk]))
    latest = {attempt.job_id: attempt.pk for attempt in every if with_candidates}
    decided = sql.mapping(Decision, "pk", "placement", pk=list(latest.values()))
    adapters = sql.mapping(Adapter, "job", "pk", job=[job.pk for job in found if job.kind == "adapter"])
    holds = {job.pk: attempts[job.pk][-1] for job in found if job.is_hold and job.state == JobState.RUNNING}
    holding = {
        node.name: node for node in sql.select(Node, name={place.nodes[0] for _, place in holds.values()})
    }
    return [
        _show(
            job,
            attempts[job.pk],
            viewer,
            placement=_placement(job, decided.get(latest.get(job.pk)), with_candidates),
            adapter_id=adapters.get(job.pk),
            hold=_hold(job, *holds[job.pk], holding) if job.pk in holds else None,
        )
        for job in found
    ]


def _whereabouts(attempt_ids: list[int]) -> dict[int, _Whereabouts]:
    attempt_of = sql.mapping(Launch.attempts.through, "launch", "attempt", attempt=attempt_ids)
    parts = sorted(
        sql.values(Launch, "rank", "pk", "node", "base_launch", "state", pk=list(attempt_of)),
        key=itemgetter(0),
    )
    base_launches = {base_launch for *_, base_launch, _ in parts if base_launch}
    base_launch_states = sql.mapping(Launch, "pk", "state", pk=base_launches)
    attached_launches: dict[UUID | None, set[int]] = defaultdict(set)
    present = (
        Launch.objects.filter(base_launch__in=base_launches).values_list("base_launch", "attempts__job")
        if base_launches
        else ()
    )
    for base_launch, job_id in present:
        attached_launches[base_launch].add(job_id)
    held = defaultdict(list)
    for holder, *row in sql.values(
        Reservation, "launch", "gpu", "vram_mb", "whole", launch={*attempt_of, *base_launches}
    ):
        held[holder].append(row)
    names = sql.mapping(Node, "pk", "name", pk={part[2] for part in parts})
    gpus = sql.by_pk(Gpu, (row[0] for some in held.values() for row in some))
    found: dict[int, _Whereabouts] = defaultdict(_Whereabouts)
    for _, pk, node_id, base_launch, state in parts:
        place = found[attempt_of[pk]]
        place.nodes.append(names[node_id])
        place.attached_launches |= attached_launches[base_launch]
        place.preparing |= base_launch_states.get(base_launch, state) == LaunchState.PREPARING
        for gpu_id, vram_mb, whole in sorted(held[base_launch or pk], key=lambda row: gpus[row[0]].index):
            gpu = gpus[gpu_id]
            card = schemas.AttemptCard(
                node=names[node_id],
                index=gpu.index,
                type=gpu.type,
                vram_mb=vram_mb or None,
                whole=whole,
                simulated=gpu.simulated,
            )
            place.cards.append((gpu, card))
    return found


def _show(job: Job, attempts: list[tuple[Attempt, _Whereabouts]], viewer: User, **more: Any) -> schemas.Job:
    latest, is_open = attempts[-1][0] if attempts else None, job.is_open_to(viewer)
    return schemas.Job(
        id=job.pk,
        name=job.name_for(viewer),
        project=job.project.name,
        owner=job.owner.username,
        kind=job.kind,
        paused=job.paused,
        on_cpu=job.trains_on_cpu,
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
        eta=forecasts.eta_of(job, time.time(), is_open),
        spec=job.spec if is_open else {},
        sweep_id=job.sweep_id,
        params=job.params if is_open else {},
        metrics=latest.metrics.get("latest", {}) if latest and is_open else {},
        memory=schemas.Memory(**job.memory) if job.memory and is_open else None,
        **more,
    )


def _hold(job: Job, attempt: Attempt, place: _Whereabouts, holding: dict[str, Node]) -> schemas.Hold | None:
    if not attempt.started_at:
        return None
    attempt.job, node, gpus = job, holding[place.nodes[0]], [gpu for gpu, _ in place.cards]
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


def _placement(job: Job, decided: dict[str, Any] | None, with_candidates: bool) -> schemas.Placement:
    if job.state == JobState.QUEUED:
        wait = job.wait or {"summary": "It has just joined the queue."}
        return schemas.Placement(**wait) if with_candidates else schemas.Placement(summary=wait["summary"])
    return schemas.Placement(**decided or {"summary": "It ended before it was placed."})


def _show_attempt(job: Job, attempt: Attempt, place: _Whereabouts, in_full: bool) -> schemas.Attempt:
    return schemas.Attempt(
        number=attempt.number,
        state=JobState(attempt.state),
        reason=Reason(attempt.reason) if attempt.reason else None,
        detail=attempt.detail if in_full else "",
        exit_code=attempt.exit_code,
        nodes=place.nodes,
        gpus=[card for _, card in place.cards],
        simulated=attempt.simulated,
        placed_at=attempt.placed_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        peak_vram_mb=attempt.peak_vram_mb,
        peak_ram_mb=attempt.peak_ram_mb,
        setting_up=place.preparing and "environment" in job.spec and not attempt.ended_at,
        parallel=attempt.metrics.get("parallel"),
        shared_with=sorted(place.attached_launches - {job.pk}),
    )
