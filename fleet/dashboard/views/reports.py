"""The usage report's page."""

from collections import defaultdict
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.http import urlencode

from fleet.accounts.models import User
from fleet.dashboard.views.filters import filters_of
from fleet.jobs.models import Project
from fleet.reports import usage
from fleet.reports.models import DailyEnergy
from gpufleet import schemas

MOST_BARS = 92


def reports(request: HttpRequest) -> HttpResponse:
    period = filters_of(request, usage.Period)
    days, users, projects = (usage.report(period, by) for by in ("day", "user", "project"))
    context = {
        "page": "reports",
        "period": period,
        "since": days.since,
        "until": days.until,
        "query": urlencode(period.model_dump(exclude_none=True)),
        "parts": [
            _part(simulated, days, users, projects)
            for simulated in (False, True)
            if any(row.simulated == simulated for row in days.rows)
        ],
        "usage": users,
        "unheld": [
            {"name": usage.UNHELD[row.use], "row": row} for row in users.unheld if row.energy_kwh is not None
        ],
        "energy": _energy(days, users, projects),
        "owners": User.objects.order_by("username").values_list("username", flat=True),
        "projects": Project.objects.order_by("name").values_list("name", flat=True),
    }
    return render(request, "dashboard/reports.html", context)


def _part(simulated: bool, days: schemas.Usage, *groups: schemas.Usage) -> dict[str, Any]:
    """Return the totals, chart and tables for either the real cards or the simulated ones."""
    rows = [row for row in days.rows if row.simulated == simulated]
    jobs, known = sum(row.jobs for row in rows), [row for row in rows if row.used_gpu_hours is not None]
    bars = _bars(rows, days)
    return {
        "simulated": simulated,
        "allocated": sum(row.allocated_gpu_hours for row in rows),
        "used": sum(row.used_gpu_hours or 0 for row in known) if known else None,
        "jobs": jobs,
        "mean_wait_s": sum(row.jobs * (row.mean_wait_s or 0) for row in rows) / jobs if jobs else None,
        "longest_wait_s": max(row.longest_wait_s or 0 for row in rows) if jobs else None,
        "bars": bars,
        "top": max(bar["allocated"] for bar in bars),
        "tables": [
            {
                "by": group.by,
                "rows": own,
                "top": max(row.allocated_gpu_hours for row in own),
                "top_wait": max(60, *(row.mean_wait_s or 0 for row in own)),
            }
            for group in groups
            if (own := [row for row in group.rows if row.simulated == simulated])
        ],
    }


def _energy(days: schemas.Usage, *groups: schemas.Usage) -> dict[str, Any]:
    """Return the real cards' totals of waste, and their energy by person, project and day."""
    real = [row for row in days.rows if not row.simulated]
    totals = {
        name: sum(known)
        if (known := [one for row in real if (one := getattr(row, name)) is not None])
        else None
        for name in ("unused_gpu_hours", "unused_kwh", "unused_cost")
    }
    tables = [
        {"by": group.by, "rows": sorted(_real(group), key=lambda row: -(row.energy_kwh or 0))}
        for group in groups
    ]
    by_day: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in real:
        by_day[row.name]["jobs"] = row
    for one in (one for one in days.unheld if not one.simulated):
        by_day[str(one.day)][one.use] = one
    for parts in by_day.values():
        for name in ("energy_kwh", "cost"):
            known = [
                value
                for use in DailyEnergy.Use.values
                if (value := getattr(parts.get(use), name, None)) is not None
            ]
            parts[name] = sum(known) if known else None
    return totals | {"tables": tables, "days": sorted(by_day.items(), reverse=True)[:MOST_BARS]}


def _real(report: schemas.Usage) -> list[schemas.UsageRow]:
    return [row for row in report.rows if not row.simulated]


def _bars(rows: list[schemas.UsageRow], days: schemas.Usage) -> list[dict[str, Any]]:
    """Return a bar for each day, or for every few days of a long period."""
    length = (days.until - days.since).days + 1
    step = -(-length // MOST_BARS)
    bars: list[dict[str, Any]] = [
        {"day": days.since + timedelta(days=at), "days": step, "allocated": 0, "used": 0}
        for at in range(0, length, step)
    ]
    for row in rows:
        bar = bars[(days.since.fromisoformat(row.name) - days.since).days // step]
        bar["allocated"] += row.allocated_gpu_hours
        bar["used"] += row.used_gpu_hours or 0
    return bars
