"""Converting rows to the scheduler's types, and its explanations to the API's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

import scheduler
from fleet.cluster import reservations
from fleet.cluster.node_state import FULL_DISK_MB, CardView, NodeView, once_per_view
from fleet.jobs.models import Job, Launch
from fleet.jobs.session_kind import TUNNELS
from gpufleet import schemas, trainer_versions, units
from gpufleet.states import LaunchState, NodeState

TRAINER = "the trainer"
CURRENT_TRAINER = "an up-to-date worker"
KEEPS_WORKDIR = "a worker that keeps working folders"
CONTAINERS = "Docker or Podman"
CARDS_IN_CONTAINERS = "a container engine that can pass cards"
CONDA = "conda or micromamba"
JUPYTER = "JupyterLab"
_STORED = ("nodes", "gpus", "vram_mb", "exclusive", "cpus", "ram_mb", "gpu_types", "labels", "node")


def needs_of(job: Job) -> dict[str, str]:
    """Return what the job's node must have, as labels."""
    spec = job.parsed
    has_cards = bool(spec.resources and spec.resources.gpus)
    containers = [CONTAINERS, *[CARDS_IN_CONTAINERS] * has_cards] if spec.image else []
    keeps = [KEEPS_WORKDIR] if spec.outputs or spec.resume_workdir else []
    built_by = spec.environment.kind if spec.environment else ""
    is_new = spec.slurm or spec.setup or built_by in ("uv_lock", "conda_file")
    current = [CURRENT_TRAINER] * bool(is_new) + [CONDA] * (built_by == "conda_file")
    return _as_labels(job.handler.required_labels(spec) + containers + keeps + current, spec.all_datasets)


def _as_labels(software: Iterable[str], datasets: Iterable[str]) -> dict[str, str]:
    return dict.fromkeys([*software, *(f"the data set {name}" for name in datasets)], scheduler.HAS)


def _labels_of(view: NodeView) -> dict[str, str]:
    """Return a node's labels. One that has not reported yet is taken to have all the software."""
    facts = view.node.facts
    is_current = trainer_versions.reported_in(facts) == trainer_versions.CURRENT
    trains, containers = facts.get("can_train", True), facts.get("containers", True)
    has = {TRAINER: trains, CURRENT_TRAINER: is_current, CONTAINERS: containers}
    has[CARDS_IN_CONTAINERS] = containers and facts.get("containers_get_cards", True)
    has[CONDA] = not facts or facts.get("builds_conda")
    has[KEEPS_WORKDIR] = not facts or facts.get("keeps_workdir")
    has[TUNNELS] = not facts or facts.get("opens_tunnels")
    has[JUPYTER] = not facts or facts.get("has_jupyter")
    return {**_as_labels(filter(has.get, has), view.datasets), **view.node.labels}


def write_request(request: scheduler.Request) -> dict[str, Any]:
    files = {"files": asdict(request.files)} if request.files != scheduler.Files() else {}
    excluded = {"exclude": list(request.exclude)} if request.exclude else {}
    return {name: getattr(request, name) for name in _STORED} | files | excluded


def read_request(stored: dict[str, Any]) -> scheduler.Request:
    fields: dict[str, Any] = {**stored, "gpu_types": tuple(stored["gpu_types"])}
    fields["exclude"] = tuple(stored.get("exclude", ()))
    if "files" in stored:
        fields["files"] = scheduler.Files(**stored["files"])
    return scheduler.Request(**fields)


def with_memory(request: scheduler.Request, mb: int) -> scheduler.Request:
    return replace(request, vram_mb=mb) if request.gpus else replace(request, ram_mb=mb)


def largest_mb(request: scheduler.Request, nodes: Sequence[scheduler.Node]) -> int:
    """Return the most memory that any of the nodes could give: VRAM, or RAM for a job with no card."""
    return (scheduler.largest_vram_mb if request.gpus else scheduler.largest_ram_mb)(request, nodes) or 0


def work_of(job: Job, request: dict[str, Any] | None = None) -> scheduler.Work:
    spec = job.parsed
    command, size = job.handler.history_key(spec)
    return scheduler.Work(
        user=job.owner.username,
        project=spec.project,
        name=spec.name,
        command=command,
        request=read_request(request or job.request),
        time_limit_s=spec.time_limit,
        size=size,
    )


def job_of(job: Job, work: scheduler.Work) -> scheduler.Job:
    return scheduler.Job(
        id=job.pk,
        request=work.request,
        user=work.user,
        project=work.project,
        # One that runs nothing of its owner's may go where only admins' jobs do.
        admin=job.owner.is_superuser or not job.handler.runs_code,
        priority=job.priority,
        preemptible=job.parsed.preemptible,
        submitted_s=job.submitted_at.timestamp(),
        queued_s=job.queued_at.timestamp(),
        time_limit_s=work.time_limit_s,
        grace_s=job.parsed.grace if job.handler.runs_code else 0,
        is_hold=not job.handler.runs_code,
    )


def booking_of(job: scheduler.Job, start_at: datetime, stored: dict[str, Any]) -> scheduler.Booking:
    """Make the booking of a hold. `stored` is from `write_booking`, or empty."""
    end_at = start_at + timedelta(seconds=job.time_limit_s or 0)
    period = f"from {start_at.isoformat(' ', 'seconds')} to {end_at.isoformat(' ', 'seconds')}"
    place = tuple(
        scheduler.Allocation(node, tuple(scheduler.CardUse(*use) for use in cards), cpus, ram_mb)
        for node, cards, cpus, ram_mb in stored.get("place", ())
    )
    return scheduler.Booking(
        job, start_at.timestamp(), end_at.timestamp(), place, stored.get("since", 0), period
    )


def write_booking(booking: scheduler.Booking, obstacle: str) -> dict[str, Any]:
    place = [
        [part.node, [[use.index, use.reserved_mb, use.whole] for use in part.cards], part.cpus, part.ram_mb]
        for part in booking.allocations
    ]
    return {"place": place, "since": booking.since_s, "obstacle": obstacle}


def nodes_of(fleet: list[NodeView]) -> tuple[scheduler.Node, ...]:
    return tuple(map(_node, fleet))


@once_per_view
def _node(view: NodeView) -> scheduler.Node:
    return scheduler.Node(
        name=view.node.name,
        cpus=view.cpus,
        ram_mb=view.ram_mb,
        ram_available_mb=view.reading.ram_available_mb if view.reading else None,
        cards=tuple(_card(view, card) for card in reservations.cards_of(view).values()),
        slots=view.node.slots,
        labels=_labels_of(view),
        why_lacking={TRAINER: view.training.problem} if view.training.problem else {},
        unavailable="" if view.state == NodeState.ONLINE else f"{view.state} ({view.reason.rstrip('.')})",
        open_to=view.open_to,
        disk_free_mb=_disk_free_mb(view),
        models=frozenset(view.node.facts.get("models", ())),
        absent=not (view.node.credential_digest or view.reading),
    )


def _disk_free_mb(view: NodeView) -> int | None:
    """Return the free disk, less the room at which the node is cordoned and what its jobs will fetch."""
    if view.reading is None or view.reading.disk_free_mb is None:
        return None
    starting = {launch.attempt for launch in view.launches if launch.state != LaunchState.RUNNING}
    promised_mb = sum(read_request(attempt.request).files.disk_mb for attempt in starting)
    return max(0, view.reading.disk_free_mb - FULL_DISK_MB - promised_mb)


def _card(view: NodeView, card: CardView) -> scheduler.Card:
    gpu, why = card.gpu, view.why_no_training(card)
    return scheduler.Card(
        index=gpu.index,
        type=gpu.type,
        total_mb=gpu.vram_total_mb,
        usable_mb=card.usable_mb,
        unified=gpu.unified,
        speed=card.speed,
        simulated=gpu.simulated,
        # Others' use of unified memory is in the node's available RAM already.
        foreign_mb=0 if gpu.unified else card.foreign_mb or 0,
        holder=card.holder,
        unavailable=card.unavailable,
        cannot_run=((TRAINER, why),) if why else (),
    )


def allocation_of(view: NodeView, launch: Launch) -> scheduler.Allocation:
    uses = tuple(
        scheduler.CardUse(index, reservation.vram_mb, reservation.whole, card.used_by(reservation))
        for index, card in reservations.cards_of(view).items()
        for reservation in card.reservations
        if reservation.launch_id == launch.pk
    )
    return scheduler.Allocation(view.node.name, uses, launch.cpus, launch.ram_mb, launch.ram_used_mb or 0)


def simulated_cards(nodes: tuple[scheduler.Node, ...]) -> frozenset[tuple[str, int | None]]:
    return frozenset((node.name, card.index) for node in nodes for card in node.cards if card.simulated)


def placement_of(
    explanation: scheduler.Explanation, simulated: frozenset[tuple[str, int | None]]
) -> schemas.Placement:
    placement = schemas.Placement.model_validate(explanation, from_attributes=True)
    placement.suggested_changes = dict(_as_setting(*change) for change in explanation.suggested)
    for candidate in placement.candidates:
        candidate.simulated = (candidate.node, candidate.gpu) in simulated
        candidate.factors = {name: value for name, value in candidate.factors.items() if math.isfinite(value)}
    return placement


def _as_setting(field: str, value: Any) -> tuple[str, object]:
    """Write a change to a request as one to its job. A constraint is only ever dropped."""
    if field.endswith("_mb"):
        return f"resources.{field.removesuffix('_mb')}", units.exact_size(value)
    return f"resources.{field}", value if isinstance(value, int) else None


def waiting(
    job: scheduler.Job, to_succeed: set[int], to_end: set[int], start_at: datetime | None, now_s: float
) -> scheduler.Job:
    """Hold a job for as long as it waits for others, or for its time."""
    waits = []
    for parents, how in ((sorted(to_succeed), "succeed"), (sorted(to_end), "end")):
        named = ", ".join(map(str, parents[:10])) + f" and {len(parents) - 10} more" * (len(parents) > 10)
        waits += [f"for job {named} to {how}"] * bool(parents)
    if start_at and start_at.timestamp() > now_s:
        waits.append(f"until {start_at.isoformat(' ', 'seconds')}")
        job = replace(job, not_before_s=start_at.timestamp())
    elif start_at:
        job = replace(job, queued_s=max(job.queued_s or 0, start_at.timestamp()))
    held = f"It waits {', and '.join(waits)}." if waits else ""
    return replace(job, held=held, after=tuple(sorted(to_succeed | to_end)))


def real_card_types(nodes: tuple[scheduler.Node, ...]) -> frozenset[tuple[str, str]]:
    """Return the node and type of each card that is in service and not simulated."""
    in_service = (node for node in nodes if not node.unavailable)
    return frozenset((one.name, card.type) for one in in_service for card in one.cards if not card.simulated)


@lru_cache(maxsize=1024)
def runs_simulated(request: scheduler.Request, real: frozenset[tuple[str, str]]) -> bool:
    """Tell whether only simulated cards could take a request. Their runs are learned from apart."""
    return bool(request.gpus) and not any(
        request.node in (None, node) and scheduler.type_matches(card_type, request.gpu_types)
        for node, card_type in real
    )
