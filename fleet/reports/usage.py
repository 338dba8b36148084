"""The usage report: ended attempts from the daily sums, and running ones as of now."""

import csv
import io
from collections import defaultdict
from datetime import date, timedelta
from typing import Any, Literal, Self

from django.db.models import Max, Sum
from django.utils import timezone
from ninja import Field, Schema
from pydantic import model_validator

from fleet.core.spreadsheets import as_cell
from fleet.jobs.models import Attempt
from fleet.reports import daily_usage
from fleet.reports.models import DailyUsage
from gpufleet import schemas
from gpufleet.errors import InvalidField
from gpufleet.fields import Line
from gpufleet.states import JobState

By = Literal["user", "project", "day"]

_COLUMNS = {"user": "user__username", "project": "project__name", "day": "day"}
_SUMMED = ("allocated_s", "measured_s", "used_s", "jobs", "wait_s")


class Period(Schema):
    since: date | None = Field(None, description="The first day, in UTC. By default, the last 30 days count.")
    until: date | None = Field(None, description="The last day. By default, today.")
    user: Line | None = None
    project: Line | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.days[0] > self.days[1]:
            raise InvalidField(("since", "is after until; swap them"))
        return self

    @property
    def days(self) -> tuple[date, date]:
        until = self.until or timezone.now().date()
        return self.since or max(until, date.min + timedelta(days=29)) - timedelta(days=29), until


def report(period: Period, by: By) -> schemas.Usage:
    groups: dict[tuple[str, bool], daily_usage.Sums] = defaultdict(daily_usage.Sums)
    (since, until), wanted = period.days, {"user__username": period.user, "project__name": period.project}
    rows = DailyUsage.objects.filter(day__range=period.days, **{k: v for k, v in wanted.items() if v})
    sums: list[Any] = [*(Sum(name) for name in _SUMMED), Max("longest_wait_s")]
    for name, simulated, *values in rows.values_list(_COLUMNS[by], "simulated").annotate(*sums):
        groups[str(name), simulated].add(daily_usage.Sums(*values))
    running = Attempt.objects.filter(state=JobState.RUNNING).select_related("job__owner", "job__project")
    for attempt in running:
        names = {"user": attempt.job.owner.username, "project": attempt.job.project.name}
        if (period.user or names["user"], period.project or names["project"]) == tuple(names.values()):
            for day, part in daily_usage.by_day(attempt, timezone.now()):
                if since <= day <= until:
                    groups[names.get(by, str(day)), attempt.simulated].add(part)
    found = [_row(name, simulated, total) for (name, simulated), total in sorted(groups.items())]
    if by != "day":
        found.sort(key=lambda row: (row.simulated, -row.allocated_gpu_hours))
    return schemas.Usage(by=by, since=since, until=until, rows=found)


def _row(name: str, simulated: bool, sums: daily_usage.Sums) -> schemas.UsageRow:
    return schemas.UsageRow(
        name=name,
        simulated=simulated,
        allocated_gpu_hours=round(sums.allocated_s / 3600, 4),
        used_gpu_hours=round(sums.used_s / 3600, 4) if sums.measured_s else None,
        busy_share=round(sums.used_s / sums.measured_s, 4) if sums.measured_s else None,
        jobs=sums.jobs,
        mean_wait_s=round(sums.wait_s / sums.jobs, 1) if sums.jobs else None,
        longest_wait_s=round(sums.longest_wait_s, 1) if sums.jobs else None,
    )


def as_csv(usage: schemas.Usage) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([usage.by, *list(schemas.UsageRow.model_fields)[1:]])
    writer.writerows(map(as_cell, row.model_dump().values()) for row in usage.rows)
    return text.getvalue()
