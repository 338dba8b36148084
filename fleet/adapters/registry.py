"""Registering the adapter that a job trained, and handing it out."""

import re
from collections.abc import Iterator
from typing import Any

from fleet.accounts.models import User
from fleet.adapters.checks import flaw_in_weights
from fleet.adapters.models import Adapter
from fleet.core import notify
from fleet.core.blobs import blob_path
from fleet.jobs.models import Artifact, Attempt, Launch, MemoryEstimate
from fleet.jobs.storage import log_files
from gpufleet import describe
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.errors import InvalidInput
from gpufleet.units import MIB

WEIGHTS, CONFIG, SUMMARY = "adapter_model.safetensors", "adapter_config.json", "training.json"
CARD = "README.md"
PEAKS_KEPT = 50
REMARKS_KEPT = 50


def _outputs(launch: Launch) -> dict[str, Artifact]:
    return {file.path: file for file in launch.artifacts.filter(area="output")}


def _read_json(file: Artifact | None) -> dict[str, Any] | None:
    if file is None or file.size_bytes >= MIB:
        return None
    return log_files.parse_point(blob_path(file.sha256).read_bytes())


def flaw_in(launch: Launch) -> str:
    """Say why the launch's output is no usable adapter, or return an empty string."""
    files = _outputs(launch)
    if WEIGHTS not in files:
        flaw = f"it wrote no {WEIGHTS}"
    elif not _read_json(files.get(CONFIG)):
        flaw = f"it wrote no valid {CONFIG}"
    elif flaw := flaw_in_weights(blob_path(files[WEIGHTS].sha256)):
        flaw = f"{WEIGHTS} {flaw}"
    return flaw and f"Training exited 0, but {flaw}. Nothing was registered."


def register(attempt: Attempt) -> tuple[bool, str]:
    """Register an output that has passed `flaw_in`. Return whether it stopped early, and the job's detail."""
    files = _outputs(attempt.launches.get(rank=0))
    summary = _read_json(files.get(SUMMARY)) or {}
    settings = attempt.job.parsed.adapter
    assert settings
    keeps_best = settings.keep == "best" and log_files.number(summary, "val_loss") is not None
    adapter = Adapter.objects.create(
        job=attempt.job,
        weights=files[WEIGHTS],
        name=attempt.job.name,
        base_model=settings.base_model,
        base_revision=_digest(summary.get("base_revision")),
        data_sha256=_digest(summary.get("data_sha256")),
        rank=settings.rank,
        steps=_count(summary, "steps") or None,
        kept_step=(keeps_best and _count(summary, "kept_step")) or None,
        rows_skipped=_count(summary, "examples_skipped"),
        rows_cut=_count(summary, "examples_cut"),
        data_remarks=_sentences(summary.get("data_remarks")),
        **{name: log_files.number(summary, name) for name in ("first_loss", "last_loss", "val_loss")},
    )
    _keep_peak(attempt, summary)
    notify.changed("adapters")
    stopped_early = bool(summary.get("stopped_early"))
    return stopped_early, " ".join(_details(adapter, stopped_early))


def _details(adapter: Adapter, stopped_early: bool) -> Iterator[str]:
    if stopped_early:
        why = "others of its sweep had a lower validation loss"
        yield f"Stopped early, after {adapter.steps or 0} steps: {why}."
    if adapter.kept_step:
        yield f"Kept the weights of step {adapter.kept_step:,}, which had the lowest validation loss."
    if lost := describe.rows_lost(adapter.rows_skipped, adapter.rows_cut):
        yield f"Of its data, {lost}."
        if adapter.data_remarks:
            yield f"`gpufleet examples {adapter.job_id}` says which, and why."


def _count(summary: dict[str, Any], name: str) -> int:
    number = log_files.number(summary, name)
    return int(number) if number and 0 < number < 2**31 else 0


def _sentences(value: object) -> list[str]:
    """Keep what a database can store of a list that a job wrote."""
    texts = [one for one in value if isinstance(one, str)] if isinstance(value, list) else []
    return ["".join(c if c.isprintable() else " " for c in text[:1000]) for text in texts[:REMARKS_KEPT]]


def _digest(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch("[0-9a-f]{1,64}", value) else ""


def _keep_peak(attempt: Attempt, summary: dict[str, Any]) -> None:
    """Keep a run's peak memory for later estimates, if it was alone and on the device estimated for."""
    estimate, settings = attempt.job.estimate, attempt.job.parsed.adapter
    peak_mb = log_files.number(summary, "peak_memory_mb")
    if not (estimate and settings and peak_mb and summary.get("device") == estimate.question["device"]):
        return
    if not summary.get("shared_with"):
        key = MemoryEstimate.peak_key(settings)
        peak_mb = max(int(peak_mb), estimate.peaks_mb.pop(key, 0))
        estimate.peaks_mb = dict(list(estimate.peaks_mb.items())[-PEAKS_KEPT:]) | {key: peak_mb}
        estimate.save(update_fields=["peaks_mb"])


def check_start(owner: User, settings: AdapterSpec) -> None:
    """Refuse an `init_from` that the job could not go on from."""
    start = Adapter.objects.select_related("job").filter(pk=settings.init_from or 0).first()
    if start is None or not start.job.is_open_to(owner):
        advice = "`gpufleet adapters` lists them"
        raise InvalidInput(("adapter.init_from", f"you have no adapter {settings.init_from}; {advice}"))
    if (start.base_model, start.rank) != (settings.base_model, settings.rank):
        has = f"has rank {start.rank} on {start.base_model}"
        raise InvalidInput(("adapter.init_from", f"that adapter {has}; give the same rank and base_model"))


def card_of(adapter: Adapter) -> str:
    card = _outputs(adapter.weights.launch).get(CARD)
    return blob_path(card.sha256).read_text("utf-8", "replace") if card and card.size_bytes < MIB else ""


def blobs_of(adapter: Adapter) -> dict[str, str]:
    return {path: file.sha256 for path, file in _outputs(adapter.weights.launch).items()}
