"""What past attempts teach: run times, memory needs and card speeds. Kept in memory, read from the rows."""

import math
import threading

import scheduler
from fleet.cluster import to_scheduler
from fleet.core import sql
from fleet.jobs.kind import JobKind
from fleet.jobs.models import Attempt
from fleet.planning.event_cursor import EventCursor
from gpufleet.states import Reason

REMEMBERED = 5000
# A run that broke off sooner than this never got to its work.
CRASHED_WITHIN_S = 60
_OUTCOMES: dict[str, scheduler.Outcome] = {
    "": "running",
    Reason.COMPLETED: "completed",
    Reason.CANCELLED: "cancelled",
    **dict.fromkeys(
        (Reason.TIME_LIMIT, Reason.PREEMPTED, Reason.DRAINED, Reason.NODE_LOST, Reason.LEASE_EXPIRED),
        "clipped",
    ),
}


def run_of(attempt: Attempt) -> scheduler.Run:
    assert attempt.started_at
    duration_s = None
    if attempt.ended_at:
        duration_s = attempt.duration_s or (attempt.ended_at - attempt.started_at).total_seconds()
        duration_s /= attempt.sharers
    out_of_vram = attempt.reason in (Reason.CUDA_OOM, Reason.VRAM_OVERRUN)
    return scheduler.Run(
        id=attempt.pk,
        work=to_scheduler.work_of(attempt.job, attempt.request),
        started_s=attempt.started_at.timestamp(),
        duration_s=duration_s,
        outcome=_OUTCOMES.get(attempt.reason if attempt.ended_at else "", "failed"),
        # A simulated card's speed says nothing about how long a job takes on it.
        speed=None if attempt.simulated else attempt.speed,
        card_type=attempt.card_type,
        simulated=attempt.simulated,
        peak_vram_mb=attempt.peak_vram_mb if attempt.sharers == 1 else None,
        peak_ram_mb=attempt.peak_ram_mb if attempt.sharers == 1 else None,
        out_of_memory="vram" if out_of_vram else "ram" if attempt.reason == Reason.HOST_OOM else "",
    )


def _tells_a_time(run: scheduler.Run) -> bool:
    """Tell whether a run says anything of how long such work takes."""
    reached_its_limit = (run.duration_s or 0) >= (run.work.time_limit_s or math.inf)
    return (
        run.is_running
        or run.outcome == "completed"
        or reached_its_limit
        or (run.duration_s or 0) >= CRASHED_WITHIN_S
    )


def _attempts_in(events: list[tuple[int, str]] | None) -> list[Attempt]:
    """Read the started attempts of the jobs that these events start or end, or with None the latest."""
    if events is None:
        ids = Attempt.objects.exclude(started_at=None).order_by("-pk").values_list("pk", flat=True)
        which = {"pk": list(ids[:REMEMBERED])}
    else:
        which = {"job": [job_id for job_id, kind in events if kind not in ("submitted", "placed", "notice")]}
    found = sql.select(Attempt, "job", "job__owner", **which)
    return [attempt for attempt in found if attempt.started_at and not attempt.job.handler.is_open_ended]


class RunHistory:
    """The latest runs, and estimates from them. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._runs: dict[int, scheduler.Run] = {}
        self._history = scheduler.History()
        self._cursor = EventCursor()
        self.ended = 0
        """Rises whenever a run ends, which is when estimates are worth making again."""

    def catch_up(self) -> None:
        with self._lock, self._cursor.new_events() as events:
            for attempt in sorted(_attempts_in(events), key=lambda attempt: attempt.started_at or 0):
                known = self._runs.get(attempt.pk)
                if known is None or (known.is_running and attempt.ended_at):
                    self._runs[attempt.pk] = run = run_of(attempt)
                    if _tells_a_time(run):
                        self._history.add(run)
                    else:  # It stays among the runs, as one that ran out of memory tells what it needs.
                        self._history.discard(run.id)
                    self.ended += bool(attempt.ended_at)
            if len(self._runs) > 2 * REMEMBERED:
                old = set(sorted(self._runs)[:-REMEMBERED])
                self._runs = {pk: run for pk, run in self._runs.items() if run.is_running or pk not in old}
                self._history = scheduler.History(filter(_tells_a_time, self._runs.values()))

    def remaining(
        self,
        work: scheduler.Work,
        now_s: float,
        simulated: bool,
        elapsed_s: float = 0,
        speed: float | None = None,
        progress: scheduler.Progress | None = None,
        kind: JobKind | None = None,
    ) -> scheduler.Estimate | None:
        """Estimate how much longer this work takes, after `elapsed_s`."""
        if kind and (own := kind.time_left(work.time_limit_s, elapsed_s)):
            return own
        speed = None if simulated else speed
        with self._lock:
            if not elapsed_s and not progress:
                return self._history.estimate(work, now_s, speed=speed, simulated=simulated)
            return self._history.remaining(
                work, elapsed_s, now_s, speed=speed, simulated=simulated, progress=progress
            )

    def memory(self, work: scheduler.Work, simulated: bool) -> scheduler.MemorySuggestion | None:
        with self._lock:
            return scheduler.suggest_memory(self._runs.values(), work, simulated=simulated)

    def runs(self) -> list[scheduler.Run]:
        with self._lock:
            return list(self._runs.values())
