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
from fleet.serializers import from_row
from gpufleet import schemas
from gpufleet.states import JobState, LaunchState

# What the API always has, and only some kinds fill in.
KIND_DEFAULTS: dict[str, Any] = {"adapter_id": None, "booking": None}


@dataclass
class _Location:
    """The nodes and cards of an attempt, and the jobs that share its base model."""

    nodes: list[str] = field(default_factory=list)
    cards: list[tuple[Gpu, schemas.AttemptCard]] = field(default_factory=list)
    sharers: set[int] = field(default_factory=set)
    preparing: bool = False
    kept: list[schemas.KeptFiles] = field(default_factory=list)


def load(ids: Sequence[int]) -> list[Job]:
    """Return the jobs that exist, in the order of `ids`, with their owners and projects."""
    found = {job.pk: job for job in sql.select(Job, "owner", "project", pk=ids)}
    return [found[pk] for pk in ids if pk in found]


def show_job(job: Job, viewer: User) -> schemas.Job:
    return show_all([job], viewer)[0]


def show_rows(ids: Sequence[int], viewer: User) -> list[schemas.Job]:
    """Serialize jobs for a table, leaving out the candidates of their placements."""
    return show_all(load(ids), viewer, with_candidates=False)


def show_all(found: list[Job], viewer: User, with_candidates: bool = True) -> list[schemas.Job]:
    """Serialize jobs in a fixed number of queries. Django's prefetching would be several times slower."""
    attempts = defaultdict(list)
    every = sorted(sql.select(Attempt, job=[job.pk for job in found]), key=lambda attempt: attempt.number)
    places = _locations([attempt.pk for attempt in every])
    for attempt in every:
        attempts[attempt.job_id].append((attempt, places[attempt.pk]))
    latest = {attempt.job_id: attempt.pk for attempt in every if with_candidates}
    decided = {row[0]: row[1] for row in sql.values(Decision, "pk", "placement", pk=list(latest.values()))}
    gpus = {attempt.job_id: [gpu for gpu, _ in places[attempt.pk].cards] for attempt in every}
    own: dict[int, dict[str, Any]] = {}
    for kind in {job.kind for job in found}:
        own |= kind_named(kind).api_fields([job for job in found if job.kind == kind], gpus)
    placements = (_placement(job, decided.get(latest.get(job.pk)), with_candidates) for job in found)
    return [
        _show(job, attempts[job.pk], viewer, placement=placement, **KIND_DEFAULTS | own.get(job.pk, {}))
        for job, placement in zip(found, placements, strict=True)
    ]


def _locations(attempt_ids: list[int]) -> dict[int, _Location]:
    columns = ("rank", "id", "node__name", "base_launch", "state", "base_launch__state", "kept")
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
    found: dict[int, _Location] = defaultdict(_Location)
    for _, pk, node, base, state, base_state, kept, attempt_id in sorted(rows, key=itemgetter(0)):
        place = found[attempt_id]
        place.nodes.append(node)
        place.sharers |= sharers[base]
        place.preparing |= (base_state or state) == LaunchState.PREPARING
        if kept.get("until", 0) > time.time():
            place.kept.append(schemas.KeptFiles(node=node, **{"fetching": False} | kept))
        for one in sorted(held[base or pk], key=lambda one: one.gpu.index):
            card = from_row(
                schemas.AttemptCard, one.gpu, node=node, vram_mb=one.vram_mb or None, whole=one.whole
            )
            place.cards.append((one.gpu, card))
    return found


def _show(job: Job, attempts: list[tuple[Attempt, _Location]], viewer: User, **more: Any) -> schemas.Job:
    latest, is_open = attempts[-1][0] if attempts else None, job.is_open_to(viewer)
    return from_row(
        schemas.Job,
        job,
        name=job.name_for(viewer),
        project=job.project.name,
        owner=job.owner.username,
        reason=job.reason or None,
        paused=job.paused and job.state == JobState.QUEUED,
        detail=job.detail if is_open else "",
        progress=show_progress(job.state, latest.progress if latest else {}),
        attempts=[_show_attempt(job, attempt, place, is_open) for attempt, place in attempts],
        eta=forecasts.eta_of(job, time.time(), is_open),
        spec=job.spec if is_open else {},
        params=job.params if is_open else {},
        metrics=latest.metrics.get("latest", {}) if latest and is_open else {},
        non_finite=latest.metrics.get("non_finite", []) if latest and is_open else [],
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


def _show_attempt(job: Job, attempt: Attempt, place: _Location, is_open: bool) -> schemas.Attempt:
    return from_row(
        schemas.Attempt,
        attempt,
        reason=attempt.reason or None,
        detail=attempt.detail if is_open else "",
        nodes=place.nodes,
        kept=place.kept if is_open else [],
        gpus=[card for _, card in place.cards],
        setting_up=place.preparing
        and bool(job.spec.keys() & {"environment", "setup"})
        and not attempt.ended_at,
        parallel=attempt.metrics.get("parallel"),
        shared_with=sorted(place.sharers - {job.pk}),
    )
