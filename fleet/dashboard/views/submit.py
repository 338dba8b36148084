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
from fleet.dashboard.views.filters import is_id
from gpufleet.errors import InvalidInput
from gpufleet.jobfile import write_job

# Placement doesn't depend on these, so the preview needn't wait for them.
_PLACEHOLDERS = {"command": "true", "base_model": "model", "dataset": "data", "file": "command: 'true'"}


@never_cache
def submit(request: HttpRequest) -> HttpResponse:
    member(request)
    form = SubmitForm(request.POST or None, initial=_initial(request))
    if form.is_valid():
        try:
            spec = form.spec_to_submit(person(request))
            # A double click is one job. A form that was edited and sent again is another.
            key = form.cleaned_data["key"] and f"{form.cleaned_data['key']}:{submission.fingerprint(spec)}"
            send = submission.submit_sweep if spec.sweep else submission.submit
            return redirect(send(person(request), spec, key))
        except InvalidInput as error:
            form.add_errors(error)
    status = 422 if form.errors else 200
    return render(request, "dashboard/submit.html", {"form": form, "page": "submit"}, status=status)


def _cloned(request: HttpRequest) -> dict[str, Any] | None:
    """Return the spec of the job or sweep that the query string names, if any."""
    job, sweep = request.GET.get("job", ""), request.GET.get("sweep", "")
    if is_id(job):
        return dict(lookup.open_job(request, int(job)).spec)
    return dict(lookup.readable(request, any_sweep(int(sweep))).spec) if is_id(sweep) else None


def _initial(request: HttpRequest) -> dict[str, Any]:
    """Return the form's initial values. A cloned job that the fields can't hold opens as a job file."""
    kind = request.GET.get("kind", "command")
    if (job := _cloned(request)) is None:
        return {"kind": kind}
    return (clones.as_fields(job) if kind != "file" else None) or {"kind": "file", "file": write_job(job)}


@require_POST
def preview(request: HttpRequest) -> HttpResponse:
    filled = {name: value for name, value in request.POST.items() if str(value).strip()}
    form = SubmitForm(_PLACEHOLDERS | filled)
    context: dict[str, Any] = {"problems": [f"{name}: {errors[0]}" for name, errors in form.errors.items()]}
    if form.is_valid():
        try:
            spec = form.spec_to_submit(person(request))
            context["preview"] = submission.preview(person(request), spec)
            context["on_cpu"] = form.tab.cpu_notice(spec, form.cleaned_data)
        except InvalidInput as error:
            context["problems"] = str(error).splitlines()
    return render(request, "dashboard/submit_preview.html", context)
