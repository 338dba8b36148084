"""The retry policy: what an attempt's ending means for its job. These functions change nothing."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import scheduler
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.jobs.models import Attempt, Job
from gpufleet.states import JobState, Reason
from gpufleet.units import show_size

AVOID_S = 15
MAX_AVOID_S = 600
_NEVER_STARTED = (Reason.HANDED_BACK, Reason.NODE_FAULT)


@dataclass(frozen=True)
class Outcome:
    state: JobState
    note: str = ""
    changes: dict[str, Any] = field(default_factory=dict)
    """Fields of the job to set when it is queued again."""


def outcome_of(job: Job, attempt: Attempt) -> Outcome:
    reason = Reason(attempt.reason)
    if reason.is_success:
        return Outcome(JobState.SUCCEEDED)
    again = None if reason == Reason.CANCELLED else _another_try(job, attempt, reason)
    if reason == Reason.CANCELLED or (again and job.cancel_requested):
        return Outcome(JobState.CANCELLED)
    return again or Outcome(JobState.FAILED)


def _another_try(job: Job, attempt: Attempt, reason: Reason) -> Outcome | None:
    free = "Queued again, at no cost in retries."
    if reason in _NEVER_STARTED and attempt.started_at is None:
        return Outcome(JobState.QUEUED, free, {"avoid": _avoiding(job, attempt)})
    may_repeat = job.parsed.preemptible or job.has_retries_left
    if reason == Reason.PREEMPTED or (reason == Reason.DRAINED and may_repeat):
        return Outcome(JobState.QUEUED, free)
    if not job.has_retries_left:
        return None
    request, more = _with_more_memory(to_scheduler.read_request(job.request), attempt, reason)
    return Outcome(
        JobState.QUEUED,
        f"Queued again: retry {job.retries_used + 1} of {job.parsed.retries}{more}.",
        {"retries_used": job.retries_used + 1, "request": to_scheduler.write_request(request)},
    )


def _avoiding(job: Job, attempt: Attempt) -> dict[str, float]:
    """Keep off a node that handed the job back, for longer each time."""
    times = job.attempts.filter(reason__in=_NEVER_STARTED).count()
    until_s = time.time() + min(MAX_AVOID_S, AVOID_S * 2 ** min(times - 1, 10))
    refusers = attempt.launches.filter(reason__in=_NEVER_STARTED)
    return {**job.avoid, **dict.fromkeys(refusers.values_list("node__name", flat=True), until_s)}


def avoided(untils_s: dict[str, float], now_s: float) -> frozenset[str]:
    """Return the nodes still to avoid. A time too far off came from a clock that has been put back."""
    return frozenset(name for name, until_s in untils_s.items() if now_s < until_s <= now_s + MAX_AVOID_S)


def _with_more_memory(
    request: scheduler.Request, attempt: Attempt, reason: Reason
) -> tuple[scheduler.Request, str]:
    """Return the request for a retry, larger if memory ran out, and words that say so."""
    if reason not in (Reason.CUDA_OOM, Reason.VRAM_OVERRUN, Reason.HOST_OOM):
        return request, ""
    nodes = to_scheduler.nodes_of(load_fleet())
    if reason == Reason.HOST_OOM:
        most_mb = scheduler.largest_ram_mb(request, nodes)
        if most_mb and (ram_mb := scheduler.grow_after_oom(request.ram_mb, attempt.peak_ram_mb, most_mb)):
            return replace(request, ram_mb=ram_mb), f", now asking for {show_size(ram_mb)} of RAM"
    elif request.gpus and (most_mb := scheduler.largest_vram_mb(request, nodes)):
        held = [one for launch in attempt.launches.all() for one in launch.holder.reservations.all()]
        whole = any(reservation.whole for reservation in held)
        had_mb = min(scheduler.nominal_mb(r.gpu.vram_total_mb or 0) if r.whole else r.vram_mb for r in held)
        # After a whole card, any larger one is the next step.
        vram_mb = had_mb + 1024 if whole else scheduler.grow_after_oom(had_mb, attempt.peak_vram_mb, most_mb)
        if vram_mb and vram_mb <= most_mb:
            size = f"{'a card of at least ' if whole else ''}{show_size(vram_mb)}"
            return replace(request, vram_mb=vram_mb, exclusive=whole), f", now asking for {size} of VRAM"
    return request, ""
