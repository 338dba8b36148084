"""Phrases about a job that the CLI and the pages share."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from gpufleet import schemas
from gpufleet.states import JobState
from gpufleet.sweeps import as_text
from gpufleet.units import show_bytes, show_duration, show_range, show_size


def where(attempt: schemas.Attempt) -> str:
    places = []
    for node in attempt.nodes:
        indices = [str(card.index) for card in attempt.gpus if card.node == node]
        places.append(
            f"{node} card{'s' if len(indices) > 1 else ''} {', '.join(indices)}" if indices else node
        )
    return "; ".join(places) + (" (simulated)" if attempt.simulated else "")


def _in(p50_s: float | None, p90_s: float | None) -> str:
    if p50_s is None:
        return "unknown"
    return "any moment" if max(p50_s, p90_s or 0) < 1 else f"in {show_range(p50_s, p90_s)}"


def starts(eta: schemas.Eta) -> str:
    return _in(eta.start_p50_s, eta.start_p90_s)


def finishes(eta: schemas.Eta) -> str:
    return _in(eta.finish_p50_s, eta.finish_p90_s)


def ran_for(timed: schemas.Job | schemas.Attempt, now: datetime) -> str:
    return (
        show_duration(((timed.ended_at or now) - timed.started_at).total_seconds())
        if timed.started_at
        else ""
    )


def holding(hold: schemas.Hold, now: datetime) -> str:
    idle = f", idle for {show_duration((now - hold.idle_since).total_seconds())}" if hold.idle_since else ""
    return f"held for {show_duration((hold.expires_at - now).total_seconds())} more{idle}"


def exports(hold: schemas.Hold) -> str:
    return "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in hold.variables.items())


def commit(git: dict[str, Any] | None) -> str:
    if not git:
        return ""
    branch = f" on {git['branch']}" if git.get("branch") else ""
    return f"commit {git['commit'][:10]}{branch}{', with uncommitted changes' if git.get('dirty') else ''}"


def quota(project: schemas.Project) -> str:
    ram = project.max_ram_mb and show_size(project.max_ram_mb)
    limits = {"cards": project.max_gpus, "CPUs": project.max_cpus, "of RAM": ram, "jobs": project.max_jobs}
    return ", ".join(f"{most} {what}" for what, most in limits.items() if most is not None) or "none"


def counts(sweep: schemas.Sweep) -> str:
    return ", ".join(f"{sweep.counts[state]} {state}" for state in JobState if state in sweep.counts)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def side_by_side(adapters: Sequence[schemas.Adapter]) -> list[list[str]]:
    """Rows of a label and each adapter's value. Of several adapters' settings, only those that differ."""
    rows = [
        ["name", *(one.name for one in adapters)],
        ["validation loss", *(number(one.val_loss) for one in adapters)],
        ["training loss", *(f"{number(one.first_loss)} to {number(one.last_loss)}" for one in adapters)],
        ["steps trained", *(str(one.steps) for one in adapters)],
        ["size", *(show_bytes(one.size_bytes) for one in adapters)],
        ["data sha256", *((one.data_sha256 or "")[:12] for one in adapters)],
        ["base revision", *((one.base_revision or "")[:12] for one in adapters)],
    ]
    for key in dict.fromkeys(key for one in adapters for key in one.settings):
        values = [
            "" if one.settings.get(key) in (None, {}) else as_text(one.settings[key]) for one in adapters
        ]
        if len(set(values)) > 1 or (len(values) == 1 and values[0]):
            rows.append([key, *values])
    return rows


def gain(parallel: schemas.Parallel) -> str:
    """Whether the ranks together beat the fastest of them. Empty until there is something to go by."""
    together, alone = parallel.together_samples_per_s, parallel.fastest_alone_samples_per_s
    if not (together and alone) or len(parallel.ranks) < 2:
        return ""
    speeds = f"{together:,.1f} samples a second against {alone:,.1f}"
    if together >= alone:
        return f"Together the ranks are {together / alone:.1f}x as fast as the fastest alone: {speeds}."
    averaging_s, idle_s = (
        sum(getattr(one, kind) for one in parallel.ranks) for kind in ("average_s", "idle_s")
    )
    advice = (
        "Try policy cadence, or compression" if averaging_s > idle_s else "Try a larger batch, or fewer ranks"
    )
    return f"The fastest card alone would be quicker. Together they do {speeds} for it alone. {advice}."
