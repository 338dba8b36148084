"""Registering the adapter that a job trained, and handing it out."""

import re
from typing import Any

from fleet import news
from fleet.accounts.models import User
from fleet.adapters.checks import flaw_in_weights
from fleet.adapters.models import Adapter
from fleet.jobs import streams
from fleet.jobs.models import Artifact, Attempt, Launch
from fleet.web.files import blob_path
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.errors import InvalidInput
from gpufleet.units import MIB

WEIGHTS, CONFIG, SUMMARY = "adapter_model.safetensors", "adapter_config.json", "training.json"
CARD = "README.md"
PEAKS_KEPT = 50


def _outputs(launch: Launch) -> dict[str, Artifact]:
    return {file.path: file for file in launch.artifacts.filter(area="output")}


def _read_json(file: Artifact | None) -> dict[str, Any] | None:
    return (
        streams.parse_point(blob_path(file.sha256).read_bytes()) if file and file.size_bytes < MIB else None
    )


def flaw_in(launch: Launch) -> str:
    """Why the launch's output is no usable adapter; empty if it is one."""
    files = _outputs(launch)
    if WEIGHTS not in files:
        flaw = f"it wrote no {WEIGHTS}"
    elif not _read_json(files.get(CONFIG)):
        flaw = f"it wrote no valid {CONFIG}"
    elif flaw := flaw_in_weights(blob_path(files[WEIGHTS].sha256)):
        flaw = f"{WEIGHTS} {flaw}"
    return flaw and f"Training exited 0, but {flaw}. Nothing was registered."


def register(attempt: Attempt) -> str:
    """For an attempt whose output has passed `flaw_in`. Returns a sentence if it was stopped early."""
    files = _outputs(attempt.launches.get(rank=0))
    summary = _read_json(files.get(SUMMARY)) or {}
    settings = attempt.job.parsed.adapter
    assert settings
    steps = streams.number(summary, "steps")
    Adapter.objects.create(
        job=attempt.job,
        weights=files[WEIGHTS],
        name=attempt.job.name,
        base_model=settings.base_model,
        base_revision=_digest(summary.get("base_revision")),
        data_sha256=_digest(summary.get("data_sha256")),
        rank=settings.rank,
        steps=int(steps) if steps and 0 < steps < 2**31 else None,
        **{name: streams.number(summary, name) for name in ("first_loss", "last_loss", "val_loss")},
    )
    _keep_peak(attempt, summary)
    news.changed("adapters")
    if not summary.get("stopped_early"):
        return ""
    return f"Stopped early, after {steps or 0:.0f} steps: others of its sweep had a lower validation loss."


def _digest(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch("[0-9a-f]{1,64}", value) else ""


def _keep_peak(attempt: Attempt, summary: dict[str, Any]) -> None:
    """A run that was alone, on the kind of device that was estimated for, corrects the estimate."""
    estimate, settings = attempt.job.estimate, attempt.job.parsed.adapter
    peak_mb = streams.number(summary, "peak_memory_mb")
    if not (estimate and settings and peak_mb and summary.get("device") == estimate.question["device"]):
        return
    if not summary.get("shared_with"):
        peak_mb = max(int(peak_mb), estimate.peaks_mb.pop(settings.dataset, 0))
        estimate.peaks_mb = dict(list(estimate.peaks_mb.items())[-PEAKS_KEPT:]) | {settings.dataset: peak_mb}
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
