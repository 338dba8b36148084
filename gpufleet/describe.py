"""Phrases about a job that the CLI and the pages share."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from gpufleet import schemas
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.schemas.lab import Held, Limit
from gpufleet.states import JobState
from gpufleet.sweeps import as_text
from gpufleet.units import show_bytes, show_duration, show_range, show_size

HIDDEN = "(hidden)"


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


def counted(number: float, noun: str) -> str:
    return f"{round(number, 2):,g} {noun}{'' if round(number, 2) == 1 else 's'}"


def _amount(resource: str, amount: float) -> str:
    nouns = {"gpus": "card", "cpus": "CPU", "jobs": "job"}
    return counted(amount, nouns[resource]) if resource in nouns else f"{show_size(amount)} of RAM"


def quota(project: schemas.Project) -> str:
    """Describe the limits that bind a project, and whose they are if not its own."""
    limits = ", ".join(_amount(one.resource, one.most) for one in project.limits)
    if project.draws_on in ("", project.name):
        return limits or "none"
    return f"shares that of {project.draws_on} ({limits or 'no limit'})"


def use_of(limit: Limit) -> str:
    """Describe the use of a limit, such as "1 of 2 cards"."""
    held = show_size(limit.held) if limit.resource == "ram_mb" else f"{round(limit.held, 2):,g}"
    return f"{held} of {_amount(limit.resource, limit.most)}"


def in_use(limits: Sequence[Limit] | None, held: Held) -> str:
    """Describe the use of each limit or, if there is none, the cards and jobs that are held."""
    if limits:
        return ", ".join(map(use_of, limits))
    return f"{counted(held.gpus, 'card')}, {counted(held.jobs, 'job')}" if held.jobs else "nothing"


def counts(sweep: schemas.Sweep) -> str:
    return ", ".join(f"{sweep.counts[state]} {state}" for state in JobState if state in sweep.counts)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}".replace("nan", "NaN")


def on_cpu(spec: dict[str, Any]) -> str:
    """Say that a fine-tune gets no card, and why. `spec` is empty for someone else's job."""
    if "resources" in spec:
        return (
            "It trains on the CPU, as its resources ask for no card. For a card, add gpus: 1 or vram: auto."
        )
    return f"It trains on the CPU{', as no node that can train it has a card' if spec else ''}."


def rows_lost(skipped: int, cut: int) -> str:
    """Say how many rows a fine-tune skipped and cut. Empty if none."""
    fates = {"skipped": skipped, "cut to max_length": cut}
    return " and ".join(
        f"{rows:,} {'rows were' if rows > 1 else 'row was'} {fate}" for fate, rows in fates.items() if rows
    )


def setting(value: Any, file_names: Mapping[str, str]) -> str:
    """Write a setting's value, with uploaded files under their names."""
    if isinstance(value, list):
        return ", ".join(setting(one, file_names) for one in value)
    if isinstance(value, dict):
        return ", ".join(f"{key}={one}" for key, one in value.items())
    return "" if value is None else file_names.get(str(value), as_text(value))


def side_by_side(adapters: Sequence[schemas.Adapter]) -> list[list[str]]:
    """Make rows of a label and each adapter's value. Of several adapters' settings, only those that differ.

    What is hidden from the reader is said to be, and counts as no difference.
    """
    rows = [
        ["name", *(one.name for one in adapters)],
        ["validation loss", *(_validation_loss(one) for one in adapters)],
        ["training loss", *(f"{number(one.first_loss)} to {number(one.last_loss)}" for one in adapters)],
        ["steps trained", *(str(one.steps) for one in adapters)],
        ["size", *(show_bytes(one.size_bytes) for one in adapters)],
        ["data sha256", *((one.data_sha256 or "")[:12] if one.settings else HIDDEN for one in adapters)],
        ["base revision", *((one.base_revision or "")[:12] for one in adapters)],
    ]
    if any(lost := [rows_lost(one.rows_skipped, one.rows_cut) for one in adapters]) and len(adapters) > 1:
        rows.append(["of its data", *lost])
    for key in dict.fromkeys(key for one in adapters for key in one.settings):
        values = [_settings_of(one)[key] for one in adapters if one.settings]
        shown = [
            setting(_settings_of(one)[key], one.file_names) if one.settings else HIDDEN for one in adapters
        ]
        if any(value != values[0] for value in values) or (len(adapters) == 1 and shown[0]):
            rows.append([key, *shown])
    return rows


def _validation_loss(adapter: schemas.Adapter) -> str:
    return number(adapter.val_loss) + (f", at step {adapter.kept_step:,}" if adapter.kept_step else "")


def _settings_of(adapter: schemas.Adapter) -> dict[str, Any]:
    """Fill in the defaults that the API leaves out."""
    defaults = {key: field.default for key, field in AdapterSpec.model_fields.items()}
    return defaultdict(lambda: None, defaults | adapter.settings)


def cautions(adapters: Sequence[schemas.Adapter]) -> list[str]:
    """Say why these adapters' losses can't be compared, or why that is not known."""
    seen = [_settings_of(one) for one in adapters if one.settings]
    found = []
    if len({one.data_sha256 for one in adapters if one.data_sha256}) > 1:
        found.append("These were trained on different data, so their losses can't be compared.")
    elif len({(one["eval_dataset"], one["eval_split"]) for one in seen}) > 1:
        found.append("These were validated on different data, so their validation losses can't be compared.")
    if len({(one["method"], one["beta"]) for one in seen}) > 1:
        found.append("These differ in method or beta, so their losses are on different scales.")
    if hidden := ", ".join(str(one.id) for one in adapters if not one.settings):
        found.append(f"The data and settings of adapter {hidden} are hidden from you, and are not compared.")
    return found


def gain(parallel: schemas.Parallel) -> str:
    """Say whether the ranks together beat the fastest of them. Return "" until that is measured."""
    together, alone = parallel.together_samples_per_s, parallel.fastest_alone_samples_per_s
    if (
        not (together and alone)
        or len(parallel.ranks) < 2
        or (parallel.auto and len(parallel.auto.ranks) < 2)
    ):
        return ""
    speeds = f"{together:,.1f} samples a second against {alone:,.1f}"
    if together >= alone:
        return f"Together the ranks are {together / alone:.1f}x as fast as the fastest alone: {speeds}."
    if parallel.auto or any(rank.state == "hung" for rank in parallel.ranks):
        # The totals include the time before it had chosen, or the wait for a hung rank.
        return ""
    averaging_s, idle_s = (
        sum(getattr(one, kind) for one in parallel.ranks) for kind in ("average_s", "idle_s")
    )
    advice = (
        "Try policy cadence, or compression" if averaging_s > idle_s else "Try a larger batch, or fewer ranks"
    )
    return f"The fastest card alone would be quicker. Together they do {speeds} for it alone. {advice}."
