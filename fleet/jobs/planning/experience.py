"""What past attempts teach: run times, memory needs and card speeds. Kept in memory, read from the rows."""

import threading
from datetime import datetime

from django.db.models import Q

import scheduler
from fleet.inventory.models import CardSpeed
from fleet.jobs.models import Attempt
from fleet.jobs.planning import terms
from gpufleet.states import JobState, Reason

REMEMBERED = 5000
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
        work=terms.work_of(attempt.job, attempt.request),
        started_s=attempt.started_at.timestamp(),
        duration_s=duration_s,
        outcome=_OUTCOMES.get(attempt.reason if attempt.ended_at else "", "failed"),
        # A pretend card's speed says nothing about how long a job takes on it.
        speed=None if attempt.simulated else attempt.speed,
        card_type=attempt.card_type,
        simulated=attempt.simulated,
        peak_vram_mb=attempt.peak_vram_mb if attempt.sharers == 1 else None,
        peak_ram_mb=attempt.peak_ram_mb if attempt.sharers == 1 else None,
        out_of_memory="vram" if out_of_vram else "ram" if attempt.reason == Reason.HOST_OOM else "",
    )


class Experience:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._runs: dict[int, scheduler.Run] = {}
        self._history = scheduler.History()
        self._read_until: datetime | None = None
        self.ended = 0
        """Rises whenever a run ends, which is when estimates are worth making again."""

    def catch_up(self) -> None:
        with self._lock:
            attempts = (
                Attempt.objects.exclude(started_at=None)
                .exclude(job__kind="hold")
                .select_related("job__owner")
            )
            if self._read_until:
                running = [pk for pk, run in self._runs.items() if run.is_running]
                attempts = attempts.filter(
                    Q(ended_at__gt=self._read_until)
                    | Q(pk__in=Attempt.objects.filter(state=JobState.RUNNING).exclude(pk__in=running))
                )
            for attempt in sorted(
                attempts.order_by("-pk")[:REMEMBERED], key=lambda attempt: attempt.started_at or 0
            ):
                self._runs[attempt.pk] = run = run_of(attempt)
                self._history.add(run)
                if attempt.ended_at:
                    self._read_until = max(self._read_until or attempt.ended_at, attempt.ended_at)
                    self.ended += 1
            if len(self._runs) > 2 * REMEMBERED:
                old = set(sorted(self._runs)[:-REMEMBERED])
                self._runs = {pk: run for pk, run in self._runs.items() if run.is_running or pk not in old}
                self._history = scheduler.History(self._runs.values())

    def remaining(
        self,
        work: scheduler.Work,
        now_s: float,
        simulated: bool,
        elapsed_s: float = 0,
        speed: float | None = None,
        progress: scheduler.Progress | None = None,
    ) -> scheduler.Estimate | None:
        if work.command == terms.HOLD and work.time_limit_s:
            left_s = max(1, work.time_limit_s - elapsed_s)
            return scheduler.Estimate(left_s, left_s, "its expiry, unless it is released or extended")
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

    def store_speeds(self) -> None:
        rows = {scheduler.canonical_type(row.type): row for row in CardSpeed.objects.all()}
        with self._lock:
            runs = list(self._runs.values())
        priors = {card_type: row.speed for card_type, row in rows.items() if row.speed}
        for card_type, found in scheduler.refine_speeds(runs, priors).items():
            row = rows.get(card_type) or CardSpeed(type=card_type)
            if (row.measured, row.runs) != (found.speed, found.runs):
                row.measured, row.runs = found.speed, found.runs
                row.save(update_fields=["measured", "runs"] if row.pk else None)
