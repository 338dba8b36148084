"""The usage report: ended attempts from the daily sums, running ones as of now, and their energy."""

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
from fleet.reports import daily_usage, energy_price
from fleet.reports.energy import EnergySums, Use
from fleet.reports.models import DailyEnergy, DailyUsage
from gpufleet import schemas
from gpufleet.errors import InvalidField
from gpufleet.fields import Line
from gpufleet.states import JobState

By = Literal["user", "project", "day"]

JOULES_PER_KWH = 3.6e6
UNHELD = {"idle": "Idle cards", "outside": "Outside gpufleet"}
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
    price, held, drawn = energy_price.current(), _held(period, by), _drawn(period, by)
    keys = {*held, *((name, simulated) for use, name, simulated in drawn if use == Use.JOBS)}
    rows = [_row(*key, held[key], drawn[Use.JOBS, *key], price) for key in sorted(keys)]
    if by != "day":
        rows.sort(key=lambda row: (row.simulated, -row.allocated_gpu_hours))
    unheld = [
        schemas.EnergyRow(use=use, day=day or None, simulated=simulated, **_energy(sums, 0, price))
        for (use, day, simulated), sums in sorted(drawn.items())
        if use != Use.JOBS
    ]
    total = EnergySums()
    for sums in (sums for (_, _, simulated), sums in drawn.items() if not simulated):
        total.add(sums)
    parts: list[schemas.UsageRow | schemas.EnergyRow] = [*rows, *unheld]
    unmetered = sum(row.unmetered_gpu_hours for row in parts if not row.simulated)
    return schemas.Usage(
        by=by,
        since=period.days[0],
        until=period.days[1],
        rows=rows,
        unheld=unheld,
        total=schemas.Energy(**_energy(total, 0, price) | {"unmetered_gpu_hours": round(unmetered, 4)}),
        **price.model_dump(),
    )


def _filters(period: Period) -> dict[str, Any]:
    wanted = {"user__username": period.user, "project__name": period.project}
    return {"day__range": period.days, **{key: value for key, value in wanted.items() if value}}


def _held(period: Period, by: By) -> dict[tuple[str, bool], daily_usage.Sums]:
    """Sum the attempts' card time and waits, by name and by whether the cards are simulated."""
    groups: dict[tuple[str, bool], daily_usage.Sums] = defaultdict(daily_usage.Sums)
    rows, (since, until) = DailyUsage.objects.filter(**_filters(period)), period.days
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
    return groups


def _drawn(period: Period, by: By) -> dict[tuple[str, str, bool], EnergySums]:
    """Sum the cards' readings, by use, by name and by whether the cards are simulated."""
    groups: dict[tuple[str, str, bool], EnergySums] = defaultdict(EnergySums)
    rows = DailyEnergy.objects.filter(**_filters(period)).values_list("use", _COLUMNS[by], "simulated")
    sums: list[Any] = [Sum(name) for name in vars(EnergySums())]
    for use, name, simulated, *values in rows.annotate(*sums):
        groups[use, str(name or ""), simulated] = EnergySums(*values)
    return groups


def _kwh_and_cost(joules: float | None, price: schemas.EnergyPrice) -> tuple[float | None, float | None]:
    if joules is None:
        return None, None
    energy_kwh = joules / JOULES_PER_KWH
    return round(energy_kwh, 9), None if price.price_per_kwh is None else round(
        energy_kwh * price.price_per_kwh, 9
    )


def _energy(sums: EnergySums, allocated_s: float, price: schemas.EnergyPrice) -> dict[str, Any]:
    energy_kwh, cost = _kwh_and_cost(sums.joules if sums.metered_s else None, price)
    # Time that was held, but of which no reading has been booked, is unknown too.
    unmetered_s = max(allocated_s, sums.card_s) - sums.metered_s
    return {
        "energy_kwh": energy_kwh,
        "cost": cost,
        "unmetered_gpu_hours": round(max(0, unmetered_s) / 3600, 4),
    }


def _row(
    name: str, simulated: bool, sums: daily_usage.Sums, drawn: EnergySums, price: schemas.EnergyPrice
) -> schemas.UsageRow:
    is_known = drawn.watched_s and drawn.metered_s
    unused_kwh, unused_cost = _kwh_and_cost(drawn.unused_joules if is_known else None, price)
    return schemas.UsageRow(
        name=name,
        simulated=simulated,
        allocated_gpu_hours=round(sums.allocated_s / 3600, 4),
        used_gpu_hours=round(sums.used_s / 3600, 4) if sums.measured_s else None,
        busy_share=round(sums.used_s / sums.measured_s, 4) if sums.measured_s else None,
        jobs=sums.jobs,
        mean_wait_s=round(sums.wait_s / sums.jobs, 1) if sums.jobs else None,
        longest_wait_s=round(sums.longest_wait_s, 1) if sums.jobs else None,
        unused_gpu_hours=round(drawn.unused_s / 3600, 6) if drawn.watched_s else None,
        unused_kwh=unused_kwh,
        unused_cost=unused_cost,
        **_energy(drawn, sums.allocated_s, price),
    )


def as_csv(usage: schemas.Usage) -> str:
    """Write the rows, after one for each part of the energy that was no job's. `use` tells them apart."""
    rows = [row.model_dump() | {"use": Use.JOBS.value} for row in usage.rows]
    nothing_held = {"allocated_gpu_hours": 0, "jobs": 0}
    unheld = [
        {**row.model_dump(exclude={"day"}), **nothing_held, "name": row.day or f"({UNHELD[row.use].lower()})"}
        for row in usage.unheld
        if row.energy_kwh is not None
    ]
    text, columns = io.StringIO(), [*schemas.UsageRow.model_fields, "currency", "use"]
    writer = csv.writer(text)
    writer.writerow([usage.by, *columns[1:]])
    for row in unheld + rows:
        writer.writerow(as_cell((row | {"currency": usage.currency}).get(key)) for key in columns)
    return text.getvalue()
