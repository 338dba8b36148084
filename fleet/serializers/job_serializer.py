"""Jobs as the API shows them. The pages show these same objects, so the two can't disagree."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any
from uuid import UUID

from fleet.accounts.models import User
from fleet.core import sql
from fleet.inventory.models import Gpu
from fleet.jobs.kind import kind_named
from fleet.jobs.models import Attempt, Decision, Job, Launch, Reservation
from fleet.planning import forecasts
from gpufleet import schemas
from gpufleet.states import JobState, LaunchState, Reason

# What the API always has, and only some kinds fill in.
_OF_NO_KIND = {"adapter_id": None}


@dataclass
class _Whereabouts:
    """Where an attempt is, or was."""

    nodes: list[str] = field(default_factory=list)
    cards: list[tuple[Gpu, schemas.AttemptCard]] = field(default_factory=list)
    sharers: set[int] = field(default_factory=set)
    preparing: bool = False


def load(ids: Sequence[int]) -> list[Job]:
    """Those that exist, in order, with their owners and projects."""
    found = {job.pk: job for job in sql.select(Job, "owner", "project", pk=ids)}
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
    decided = {row[0]: row[1] for row in sql.values(Decision, "pk", "placement", pk=list(latest.values()))}
    gpus, own = (
        {attempt.job_id: [gpu for gpu, _ in places[attempt.pk].cards] for attempt in every},
        dict[int, Any](),
    )
    for kind in {job.kind for job in found}:
        own |= kind_named(kind).api_fields([job for job in found if job.kind == kind], gpus)
    placements = (_placement(job, decided.get(latest.get(job.pk)), with_candidates) for job in found)
    return [
        _show(job, attempts[job.pk], viewer, placement=placement, **_OF_NO_KIND | own.get(job.pk, {}))
        for job, placement in zip(found, placements, strict=True)
    ]


def _whereabouts(attempt_ids: list[int]) -> dict[int, _Whereabouts]:
    columns = ("rank", "id", "node__name", "base_launch", "state", "base_launch__state")
    rows = sql.values(
        Launch.attempts.through, *(f"launch__{name}" for name in columns), "attempt", attempt=attempt_ids
    )
    bases = {row[3] for row in rows if row[3]}
    sharers: dict[UUID | None, set[int]] = defaultdict(set)
    for base, job_id in sql.values(Launch, "base_launch", "attempts__job", base_launch=bases):
        sharers[base].add(job_id)
    held = defaultdict(list)
    for one in sql.select(Reservation, "gpu", launch={*(row[1] for row in rows), *bases}):
        held[one.launch_id].append(one)
    found: dict[int, _Whereabouts] = defaultdict(_Whereabouts)
    for _, pk, node, base, state, base_state, attempt_id in sorted(rows, key=itemgetter(0)):
        place = found[attempt_id]
        place.nodes.append(node)
        place.sharers |= sharers[base]
        place.preparing |= (base_state or state) == LaunchState.PREPARING
        for one in sorted(held[base or pk], key=lambda one: one.gpu.index):
            about = {"index": one.gpu.index, "type": one.gpu.type, "simulated": one.gpu.simulated}
            card = schemas.AttemptCard.model_validate(
                about | {"node": node, "vram_mb": one.vram_mb or None, "whole": one.whole}
            )
            place.cards.append((one.gpu, card))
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
        shared_with=sorted(place.sharers - {job.pk}),
    )
