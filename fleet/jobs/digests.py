"""What lists need of a job's metrics, kept up to date so that they never read its file."""

from typing import Any
from uuid import UUID

from fleet.jobs import streams

MAX_NAMES = 32
# This runs under the lock, so a job that reports faster than this is judged by its newest points.
MAX_BYTES_AT_ONCE = 256 * 1024
_NO_METRICS = ("step", "total_steps", "rung")


def update(known: dict[str, Any], launch: UUID, complete: bool) -> dict[str, Any]:
    """`latest` is each metric's last value; `rungs` the validation loss at each rung of a sweep."""
    latest, rungs = dict(known.get("latest", {})), dict(known.get("rungs", {}))
    offset = max(known.get("offset", 0), streams.size_of(launch, "metrics") - MAX_BYTES_AT_ONCE)
    points, offset, _ = streams.read_metrics(launch, offset, MAX_BYTES_AT_ONCE, complete)
    for point in points:
        numbers = {name: value for name in point if (value := streams.number(point, name)) is not None}
        for name, value in numbers.items():
            is_name = name.isprintable() and len(name) <= 100 and name not in _NO_METRICS
            if is_name and (name in latest or len(latest) < MAX_NAMES):
                latest[name] = value
        if numbers.get("rung") in range(MAX_NAMES) and "val_loss" in numbers:
            rungs[f"{numbers['rung']:.0f}"] = numbers["val_loss"]
    return {**known, "offset": offset, "latest": latest, "rungs": rungs}
