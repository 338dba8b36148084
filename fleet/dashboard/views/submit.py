"""The submit page, and its preview of where and when the job would run."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from fleet import submission
from fleet.accounts.auth import member, person
from fleet.api import lookup
from fleet.api.sweeps import any_sweep
from fleet.dashboard import clones
from fleet.dashboard.forms import SubmitForm
from fleet.dashboard.tabs import COMMAND_FIELD, TABS
from fleet.dashboard.views.filters import is_id, once_key
from fleet.jobs.kind import kind_named
from gpufleet.errors import UserError

# Placement doesn't depend on these, so the preview needn't wait for them.
_PLACEHOLDERS = {"command": "true", "base_model": "model", "dataset": "/data", "file": "command: 'true'"}
# What a link may fill in. Nothing here decides what runs.
_FROM_A_LINK = ("start_at", "node", "gpus", "vram", "gpu_types", "labels", "time_limit", "project")


@never_cache
def submit(request: HttpRequest) -> HttpResponse:
    member(request)
    job = _cloned(request)
    initial, only_in_file = clones.initial_values(job) if job else ({}, [])
    form = SubmitForm(request.POST or None, initial=initial | _from_the_link(request))
    if form.is_valid():
        try:
            spec = form.spec_to_submit(person(request))
            send = submission.submit_sweep if spec.sweep else submission.submit
            return redirect(send(person(request), spec, once_key(request, spec)))
        except UserError as error:
            form.add_errors(error)
    context = {"form": form, "page": "submit", "is_clone": bool(job), "only_in_file": only_in_file}
    return render(request, "dashboard/submit.html", context, status=422 if form.errors else 200)


def _cloned(request: HttpRequest) -> dict[str, Any] | None:
    """Return the spec of the job or sweep that the query string names, if any."""
    job, sweep = request.GET.get("job", ""), request.GET.get("sweep", "")
    if is_id(job):
        return dict(lookup.open_job(request, int(job)).spec)
    return dict(lookup.readable(request, any_sweep(int(sweep))).spec) if is_id(sweep) else None


def _from_the_link(request: HttpRequest) -> dict[str, str]:
    given = {name: request.GET[name] for name in _FROM_A_LINK if request.GET.get(name)}
    kind = request.GET.get("kind") or request.GET.get("tab", "")
    return given | ({"kind": kind} if kind in TABS else {})


@require_POST
def preview(request: HttpRequest) -> HttpResponse:
    """Show what Submit would refuse, or else where and when the job would run."""
    filled = {name: value for name, value in request.POST.items() if str(value).strip()}
    form, context = SubmitForm(_PLACEHOLDERS | filled), {}
    if form.is_valid():
        missing = form.tab.missing(filled)
        if COMMAND_FIELD in missing:  # A sweep's values must be used somewhere, and there is no command yet.
            form.cleaned_data.update(sweep="", goal="", max_parallel="")
        try:
            spec = form.spec_to_submit(person(request))
            context = {
                "preview": (answer := submission.preview(person(request), spec, with_uploads=True)),
                "notes": [form.reworded(note) for note in answer.notes[answer.on_cpu :]],
                "on_cpu": form.tab.cpu_notice(spec, form.cleaned_data),
                "missing": [form[name].label for name in missing],
                "is_booking": not kind_named(spec.kind).runs_code,
                "start_at": spec.start_at,
            }
        except UserError as error:
            form.add_errors(error)
    return render(request, "dashboard/submit_preview.html", {"form": form, **context})
