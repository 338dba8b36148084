"""Adding an attempt's card time to the days that it spans."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from django.dispatch import receiver

from fleet.core import sql
from fleet.jobs.models import Attempt
from fleet.jobs.signals import attempt_ended
from fleet.reports.models import DailyUsage


@dataclass
class Sums:
    allocated_s: float = 0
    measured_s: float = 0
    used_s: float = 0
    jobs: int = 0
    wait_s: float = 0
    longest_wait_s: float = 0

    def add(self, other: "Sums | DailyUsage") -> None:
        self.allocated_s += other.allocated_s
        self.measured_s += other.measured_s
        self.used_s += other.used_s
        self.jobs += other.jobs
        self.wait_s += other.wait_s
        self.longest_wait_s = max(self.longest_wait_s, other.longest_wait_s)


def by_day(attempt: Attempt, until: datetime) -> Iterator[tuple[date, Sums]]:
    """Yield each UTC day of the attempt, with its usage. A job's wait counts on its first day."""
    start = attempt.placed_at.astimezone(UTC)
    cards = attempt.card_seconds(until) / max(1e-6, (until - start).total_seconds())
    sums = Sums()
    if attempt.number == 1:
        sums = Sums(jobs=1, wait_s=attempt.waited_s, longest_wait_s=attempt.waited_s)
    while True:
        midnight = datetime.combine(start.date() + timedelta(days=1), time(), UTC)
        sums.allocated_s = cards * max(0, (min(until, midnight) - start).total_seconds())
        if attempt.read_s:
            sums.measured_s = sums.allocated_s
            sums.used_s = sums.allocated_s * attempt.busy_s / attempt.read_s
        yield start.date(), sums
        if until <= midnight:
            return
        start, sums = midnight, Sums()


@receiver(attempt_ended)
def add(attempt: Attempt, **_: object) -> None:
    """Add an attempt that has just ended to the sums of its days."""
    assert attempt.ended_at
    job = attempt.job
    whose = {"user_id": job.owner_id, "project_id": job.project_id, "simulated": attempt.simulated}
    for day, sums in by_day(attempt, attempt.ended_at):
        if row := sql.first(DailyUsage, day=day, **whose):
            sums.add(row)
            sql.update(DailyUsage, {"pk": row.pk}, **vars(sums))
        else:
            sql.insert(DailyUsage(day=day, **whose, **vars(sums)))
