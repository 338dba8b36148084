from django.core.paginator import Paginator
from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from fleet.accounts.auth import person
from fleet.dashboard.views.live import render_live
from fleet.dashboard.views.ranks import timelines
from fleet.jobs import access, lifecycle, present
from fleet.jobs.models.jobs import ACTIVE
from gpufleet.states import JobState

PAGE_SIZE = 50
FILES_SHOWN = 200
RANKS_SHOWN = 64


def queue(request: HttpRequest) -> HttpResponse:
    user, jobs = person(request), present.jobs()
    mine = request.GET.get("whose") == "mine"
    jobs = jobs.filter(owner=user) if mine else jobs
    expected = F("forecast__start_p50").asc(nulls_last=True)
    groups = {
        "running": jobs.filter(state=JobState.RUNNING).order_by("pk"),
        "queued": jobs.filter(state=JobState.QUEUED).order_by(expected, "-priority", "pk"),
        "ended": jobs.exclude(state__in=ACTIVE).order_by("-ended_at"),
    }
    sections = []
    for name, rows in groups.items():
        page = Paginator(rows, PAGE_SIZE if name != "ended" else 20).get_page(request.GET.get(name))
        sections.append({"name": name, "page": page, "jobs": [present.show_job(job, user) for job in page]})
    context = {"sections": sections, "mine": mine, "any": any(section["jobs"] for section in sections)}
    return render_live(request, "jobs", context)


def job(request: HttpRequest, job_id: int) -> HttpResponse:
    row = access.any_job(job_id)
    shown = present.show_job(row, person(request))
    context: dict[str, object] = {
        "job": shown,
        "row": row,
        "latest": shown.attempts[-1] if shown.attempts else None,
    }
    if row.latest and (parallel := shown.attempts[-1].parallel):
        context |= {
            "parallel": parallel,
            "ranks": timelines(parallel, row.latest.metrics["moments"])[:RANKS_SHOWN],
        }
    if row.is_open_to(person(request)):
        files, checkpoint = access.files_of(row, None), access.files_of(row, None, checkpoint=True)
        context |= {
            "own": True,
            "events": list(row.events.order_by("-pk")[:100])[::-1],
            "files": files.order_by("path")[:FILES_SHOWN],
            "more_files": max(0, files.count() - FILES_SHOWN),
            "checkpoint": checkpoint.order_by("path")[:FILES_SHOWN],
        }
    return render_live(request, "job", context, parts=("head", "side"))


@require_POST
def cancel(request: HttpRequest, job_id: int) -> HttpResponse:
    row = access.own_job(request, job_id)
    lifecycle.cancel(row, person(request))
    return redirect(row)
