"""Start and finish times for every job, worked out off the request path and stored on its row.

They are stored as Unix times, which stay true as time passes, so a row is rewritten only when they move.
"""

import contextlib
import time
from typing import Any

import scheduler
from fleet.cluster import intervals
from fleet.cluster.node_cache import load_fleet
from fleet.core import locking, notify, sql
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE
from fleet.planning import snapshots
from gpufleet import schemas
from gpufleet.states import JobState

TIMES = ("start_p50", "start_p90", "finish_p50", "finish_p90")
RE_ESTIMATES = 300
MOST_WRITES, WRITES_AT_ONCE = 2000, 100
# Each rollout walks every job.
_IN_A_LARGE_FLEET: dict[str, Any] = {"plays": 3, "work": 200_000}
_Forecast = dict[str, Any]


def refresh() -> None:
    now_s = time.time()
    # Even with nothing to forecast, so that the next job need not wait while the last ones are read.
    snapshot, groups = snapshots.shared().take(load_fleet(), now_s, RE_ESTIMATES)
    if not (snapshot.queued or snapshot.running):
        return
    etas = dict(scheduler.forecast(snapshot, now_s, **(_IN_A_LARGE_FLEET if intervals.is_large() else {})))
    etas |= {pk: etas[first] for first, group in groups.items() if first in etas for pk in group.members}
    running = {run.job.id for run in snapshot.running}
    states = {pk: JobState.RUNNING if pk in running else JobState.QUEUED for pk in etas}
    changes = []
    for pk, old, quoted in Job.objects.filter(state__in=ACTIVE).values_list("pk", "forecast", "quote__at"):
        if pk in etas and _differs(old, new := _absolute(etas[pk], now_s), now_s):
            quote = states[pk] == JobState.QUEUED and quoted is None and new["start_p50"] is not None
            changes.append((pk, {"forecast": new, **({"quote": {**new, "at": now_s}} if quote else {})}, old))
    # Jobs with no forecast yet come first; the rest take turns, by the age of theirs.
    changes.sort(key=lambda change: change[2].get("made", 0))
    for at in range(0, min(len(changes), MOST_WRITES), WRITES_AT_ONCE):
        batch = changes[at : at + WRITES_AT_ONCE]
        with contextlib.suppress(locking.InUse), locking.unlocked_transaction():
            for pk, fields, _ in sorted(batch, key=lambda change: change[0]):
                sql.update(Job, {"pk": pk, "state": states[pk]}, **fields)
            notify.changed("jobs", *(f"job.{pk}" for pk, *_ in batch))


def _absolute(eta: scheduler.Eta, now_s: float) -> _Forecast:
    seconds = {name: getattr(eta, f"{name}_s") for name in TIMES}
    return {
        **{name: None if value is None else now_s + value for name, value in seconds.items()},
        "basis": eta.basis,
        "places": [[part.node, [use.index for use in part.cards]] for part in eta.allocations],
        "made": now_s,
    }


def _differs(old: _Forecast, new: _Forecast, now_s: float) -> bool:
    if not old or (old["basis"], old["places"]) != (new["basis"], new["places"]):
        return True
    for name in TIMES:
        if old[name] is None or new[name] is None:
            if old[name] != new[name]:
                return True
        elif abs(max(old[name], now_s) - new[name]) > max(1, 0.05 * (new[name] - now_s)):
            return True
    return False


def eta_of(job: Job, now_s: float, in_full: bool) -> schemas.Eta:
    """Return a job's stored forecast as time left. The basis can quote its command, so needs `in_full`."""
    forecast = job.forecast
    if not job.active:
        return schemas.Eta()
    left = {f"{name}_s": round(max(0, forecast[name] - now_s), 1) for name in TIMES if forecast.get(name)}
    if job.state == JobState.RUNNING:
        left |= {"start_p50_s": 0, "start_p90_s": 0}
    basis = forecast.get("basis") or "not worked out yet"
    return schemas.Eta(**left, basis=basis if in_full else "")
