"""How far a running job is, from its metrics file or else from a tqdm bar in its log."""

import time
from typing import Any
from uuid import UUID

import scheduler
from fleet.jobs.storage import log_files

TAIL_BYTES = 8192
MEAN_AFTER_S = 10
FROM_METRICS = "reported progress"


def update(known: dict[str, Any], launch: UUID, log_grew: bool, metrics_grew: bool) -> dict[str, Any]:
    """Return the launch's progress as it is to be stored, given what was `known` before."""
    now_s = time.time()
    if metrics_grew and (steps := _last_steps(launch)):
        done, total = steps
        # The rate is taken from the first report on, which leaves the job's start-up time out of it.
        restarted = known.get("source") != FROM_METRICS or done < known["done"]
        first_done, first_s = first = [done, now_s] if restarted else known["first"]
        per_s = (done - first_done) / (now_s - first_s) if done > first_done and now_s > first_s else None
        return _stored(done, total, per_s, now_s, FROM_METRICS) | {"first": first}
    if log_grew and known.get("source") != FROM_METRICS:
        bar = scheduler.parse_tqdm(log_files.tail(launch, "log", TAIL_BYTES))
        if bar is None:
            return {}  # Its bar is complete, or the job has gone on to other things.
        if (bar.done, bar.total) != (known.get("done"), known.get("total")):
            goes_on = known.get("total") == bar.total and known["done"] < bar.done
            first_done, first_s = first = (
                known["first"] if goes_on and "first" in known else [bar.done, now_s]
            )
            # tqdm's own rate is that of the last few steps, and leaves out evaluations and saves.
            per_s = (
                (bar.done - first_done) / (now_s - first_s) if now_s > first_s + MEAN_AFTER_S else bar.per_s
            )
            return _stored(bar.done, bar.total, per_s, now_s, bar.source) | {"first": first}
    return known


def _stored(done: float, total: float, per_s: float | None, at_s: float, source: str) -> dict[str, Any]:
    return {"done": done, "total": total, "per_s": per_s, "at_s": at_s, "source": source}


def _last_steps(launch: UUID) -> tuple[float, float] | None:
    for line in reversed(log_files.tail(launch, "metrics", TAIL_BYTES).splitlines()):
        point = log_files.parse_point(line) or {}
        step, total = log_files.number(point, "step"), log_files.number(point, "total_steps")
        if step is not None and total and 0 <= step <= total:
            return step, total
    return None


def of(known: dict[str, Any], now_s: float) -> scheduler.Progress | None:
    """Convert stored progress for the scheduler."""
    if not known:
        return None
    age_s = max(0, now_s - known["at_s"])
    return scheduler.Progress(known["done"], known["total"], known["per_s"], age_s, known["source"])
