"""The pages for the queue, one job, and a job's training examples."""

from typing import Any

from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleet.accounts.auth import person
from fleet.accounts.models import User
from fleet.adapters.examples import preview_of, why_none
from fleet.api import lookup
from fleet.api.jobs import JobFilter
from fleet.dashboard.views.files import entries_in
from fleet.dashboard.views.filters import Window, filters_of
from fleet.dashboard.views.live import render_live
from fleet.dashboard.views.ranks import timelines
from fleet.jobs.kind import kind_named
from fleet.jobs.models import Job, Project
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.storage import log_files
from fleet.serializers import job_serializer
from fleet.services import addresses
from fleet.services.models import Address
from gpufleet import logtext
from gpufleet.states import JobState, Reason

PAGE_SIZE = 25
FILES_SHOWN = 12
RANKS_SHOWN = 64


def queue(request: HttpRequest) -> HttpResponse:
    user, state = person(request), request.GET.get("state")
    filters = filters_of(request, JobFilter, state=[state] if state in list(JobState) else [])
    jobs, expected = filters.rows(user), F("forecast__start_p50").asc(nulls_last=True)
    groups = {
        "running": jobs.filter(state=JobState.RUNNING).order_by("pk"),
        "queued": jobs.filter(state=JobState.QUEUED).order_by(expected, "-priority", "pk"),
        "ended": jobs.exclude(state__in=ACTIVE).order_by("-pk"),
    }
    pages = {
        name: Window.of(request, name, rows.values_list("pk", flat=True), PAGE_SIZE)
        for name, rows in groups.items()
    }
    ids = [pk for page in pages.values() for pk in page.rows]
    shown = {job.id: job for job in job_serializer.show_rows(ids, user)}
    counts = {name: groups[name].count() for name in ("running", "queued") if pages[name].rows}
    context = {
        "sections": [
            {"name": name, "page": page, "jobs": [shown[pk] for pk in page.rows], "count": counts.get(name)}
            for name, page in pages.items()
            if page.rows
        ],
        "filters": filters,
        "is_filtered": any(request.GET.get(name) for name in (*JobFilter.model_fields, *groups)),
        "mine": jobs.filter(owner=user, state__in=ACTIVE).count() if filters.narrows else 0,
        "states": list(JobState),
        "owners": User.objects.order_by("username").values_list("username", flat=True),
        "projects": Project.objects.order_by("name").values_list("name", flat=True),
    }
    return render_live(request, "jobs", context)


def job(request: HttpRequest, job_id: int) -> HttpResponse:
    row, user = lookup.any_job(job_id), person(request)
    shown = job_serializer.show_job(row, user)
    context: dict[str, Any] = {
        "job": shown,
        "row": row,
        "latest": shown.attempts[-1] if shown.attempts else None,
        "manages": row.is_managed_by(user),
        "acts": row.is_owned_by(user),
        "own_project": row.project.name if row.owner_id == user.pk else "",
        "is_enterable": row.active and row.handler.runs_code,
        **row.handler.banner_context(row, user),
    }
    if shown.attempts and (parallel := shown.attempts[-1].parallel) and (attempt := row.latest):
        ranks = timelines(parallel, attempt.metrics["moments"])
        context |= {"parallel": parallel, "ranks": ranks[:RANKS_SHOWN]}
    if row.is_open_to(user):
        files = entries_in(lookup.files_of(row, None), "")
        context |= {
            "own": True,
            "input_files": kind_named(row.kind).files_shown(row),
            "events": list(row.events.order_by("-pk")[:100])[::-1],
            "files": files[:FILES_SHOWN],
            "more_files": len(files[FILES_SHOWN:]),
            "earlier_attempts": [
                one.number for one in shown.attempts[:-1] if lookup.files_of(row, one.number).exists()
            ],
            "has_checkpoint": lookup.files_of(row, None, checkpoint=True).exists(),
            "last_lines": _last_lines(row) if row.state == JobState.FAILED else [],
            "parents": row.parsed.parents[:20],
            "children": row.dependants().order_by("pk").values_list("pk", flat=True)[:20],
        }
        if request.GET.get("part") not in ("head", "side"):
            context |= row.handler.panel_context(row)
    return render_live(request, "job", context, parts=("head", "side", "panel"))


def open_service(request: HttpRequest, job_id: int) -> HttpResponse:
    """Send a browser that is logged in to a service's address, under the host name that its login is for."""
    row = lookup.open_job(request, job_id)
    if (port := Address.objects.filter(job=row).values_list("port", flat=True).first()) is None:
        return redirect(row)
    return redirect(
        addresses.url_of(port, request.get_host()) + request.GET.get("path", "").lstrip("/")[:4000]
    )


def examples(request: HttpRequest, job_id: int) -> HttpResponse:
    job = lookup.open_job(request, job_id)
    context = {"page": "job", "job": job, "data": preview_of(job), "why_none": why_none(job)}
    return render(request, "dashboard/examples.html", context)


def _last_lines(job: Job) -> list[str]:
    """Return the end of the log of the launch that failed first, or of its set-up log."""
    launches = list(job.latest.launches.all()) if job.latest else []
    launch = next((one for one in launches if not one.stop_reason and one.reason != Reason.COMPLETED), None)
    if (launch := launch or next(iter(launches), None)) is None:
        return []
    tail = log_files.tail(launch.pk, "log", logtext.TAIL_BYTES)
    if not tail and job.reason == Reason.SETUP_FAILED:
        tail = log_files.tail(launch.holder.pk, "setup", logtext.TAIL_BYTES)
    return logtext.last_lines(tail)
