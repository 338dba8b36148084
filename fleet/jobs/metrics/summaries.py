"""What lists need of a job's metrics, kept up to date so that they never read its file."""

import contextlib
import math
from typing import Any
from uuid import UUID

from pydantic import ValidationError

from fleet.jobs.storage import log_files
from gpufleet import schemas

MAX_NAMES = 100
MAX_MOMENTS = 60
# This runs under the lock, so a job that reports faster than this is judged by its newest points.
MAX_BYTES_AT_ONCE = 256 * 1024
_NO_METRICS = ("step", "total_steps", "rung")


def update(known: dict[str, Any], launch: UUID, complete: bool) -> dict[str, Any]:
    """Return the summary with the launch's new points added.

    `latest` is each metric's last value, and `non_finite` names those where that is NaN or infinite.
    `best` holds the validation metrics where `val_loss` was lowest, and `rungs` that loss at each rung.
    """
    latest = known.get("latest", {}) | dict.fromkeys(known.get("non_finite", ()))
    rungs = dict(known.get("rungs", {}))
    offset = max(known.get("offset", 0), log_files.size_of(launch, "metrics") - MAX_BYTES_AT_ONCE)
    points, offset, _ = log_files.read_metrics(launch, offset, MAX_BYTES_AT_ONCE, complete, keep_nan=True)
    for point in (point for point in points if "ranks" in point):
        with contextlib.suppress(ValidationError):
            known = _with_ranks(known, schemas.Parallel.model_validate(point))
    for point in (log_files.flattened(point) for point in points if "ranks" not in point):
        numbers = {name: value for name in point if (value := log_files.number(point, name)) is not None}
        for name in [name for name, value in point.items() if name in numbers or type(value) is float]:
            is_name = name.isprintable() and len(name) <= 100 and name not in _NO_METRICS
            if is_name and (name in latest or len(latest) < MAX_NAMES):
                latest[name] = point[name] if math.isfinite(point[name]) else None
        if numbers.get("val_loss", math.inf) < known.get("best", {}).get("val_loss", math.inf):
            known = {
                **known,
                "best": {name: one for name, one in _finite(latest).items() if name.startswith("val_")},
            }
        if numbers.get("rung") in range(MAX_NAMES) and "val_loss" in numbers:
            rungs[f"{numbers['rung']:.0f}"] = numbers["val_loss"]
    non_finite = [name for name, value in latest.items() if value is None]
    return {**known, "offset": offset, "latest": _finite(latest), "non_finite": non_finite, "rungs": rungs}


def _finite(latest: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in latest.items() if value is not None}


def _with_ranks(known: dict[str, Any], now: schemas.Parallel) -> dict[str, Any]:
    """Add the ranks' times so far to `moments`, whose spacing doubles whenever there are too many."""
    moments, spacing_s = known.get("moments", []), known.get("spacing_s", 1)
    if not moments or now.elapsed_s >= moments[-1][0] + spacing_s:
        times = {str(r.rank): [round(s, 2) for s in (r.compute_s, r.average_s, r.idle_s)] for r in now.ranks}
        moments = [*moments, [round(now.elapsed_s, 2), times]]
    if len(moments) > MAX_MOMENTS:
        moments, spacing_s = moments[::2], 2 * spacing_s
    return {**known, "parallel": now.model_dump(), "moments": moments, "spacing_s": spacing_s}
