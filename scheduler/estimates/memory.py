"""How much memory to ask for, learned from earlier peaks and out-of-memory failures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..explain.format import count
from .commands import command_head
from .records import Run, Work

_RUNS = 10
# Peaks are sampled, so the true peak lies somewhat above the highest reading.
_MARGIN = 1.15
_GROWTH = 1.5
_STEP_MB = 256


@dataclass(frozen=True, slots=True)
class MemorySuggestion:
    """VRAM per card and RAM per node; None where no run measured it."""

    vram_mb: int | None
    ram_mb: int | None
    basis: str


def suggest_memory(runs: Iterable[Run], work: Work, *, simulated: bool = False) -> MemorySuggestion | None:
    """Suggest sizes that cover the last ten runs of this command in this project; None without any.

    Runs of the very same command line are preferred. A run that failed for another cause than memory is
    left out, as it may never have reached its peak.
    """
    head = command_head(work.command)
    alike = [
        run
        for run in runs
        if (run.work.project, run.simulated) == (work.project, simulated)
        and (run.out_of_memory or run.outcome in ("completed", "clipped"))
        and (run.out_of_memory or run.peak_vram_mb or run.peak_ram_mb)
        and command_head(run.work.command) == head
    ]
    same = [run for run in alike if tuple(run.work.command) == tuple(work.command)]
    latest = sorted(same or alike, key=lambda run: run.started_s)[-_RUNS:]
    vram_mb = _cover([(r.peak_vram_mb, r.work.request.vram_mb, r.out_of_memory == "vram") for r in latest])
    ram_mb = _cover([(r.peak_ram_mb, r.work.request.ram_mb, r.out_of_memory == "ram") for r in latest])
    if vram_mb is None and ram_mb is None:
        return None
    basis = f"the highest peak of {count(len(latest), 'run')} of {head or 'this job'}, plus a margin"
    if any(run.out_of_memory for run in latest):
        basis += "; raised because one ran out of memory"
    return MemorySuggestion(vram_mb, ram_mb, basis)


def grow_after_oom(
    asked_mb: int | None, peak_mb: int | None = None, most_mb: int | None = None
) -> int | None:
    """Return the size for a retry after running out of memory: half as much again, up to `most_mb`.

    Pass `largest_vram_mb` or `largest_ram_mb` as `most_mb`. None means that there is no more to ask for.
    """
    reached_mb = max(asked_mb or 0, peak_mb or 0)
    grown_mb = _round_up(reached_mb * _GROWTH)
    if most_mb is not None:
        grown_mb = min(grown_mb, most_mb)
    return grown_mb if grown_mb > reached_mb or (asked_mb and grown_mb > asked_mb) else None


def _cover(runs: list[tuple[int | None, int | None, bool]]) -> int | None:
    """Return a size that is enough for each (peak, request, ran out of memory); None if unknown."""
    sizes = [
        grow_after_oom(asked_mb, peak_mb) or 0 if ran_out else _round_up((peak_mb or 0) * _MARGIN)
        for peak_mb, asked_mb, ran_out in runs
    ]
    return max(sizes, default=0) or None


def _round_up(mb: float) -> int:
    return math.ceil(mb / _STEP_MB) * _STEP_MB
