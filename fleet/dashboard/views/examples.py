from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.adapters.examples import preview_of, why_none
from fleet.api import lookup


def examples(request: HttpRequest, job_id: int) -> HttpResponse:
    job = lookup.open_job(request, job_id)
    context = {"page": "job", "job": job, "data": preview_of(job), "why_none": why_none(job)}
    return render(request, "dashboard/examples.html", context)
