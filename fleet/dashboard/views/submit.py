from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from fleet import submission
from fleet.accounts.auth import member, person
from fleet.adapters import sizing
from fleet.api import lookup
from fleet.api.sweeps import any_sweep
from fleet.dashboard import clones
from fleet.dashboard.forms import SubmitForm
from fleet.dashboard.views.filters import is_id
from gpufleet import describe
from gpufleet.errors import InvalidInput
from gpufleet.jobfile import with_changes
from gpufleet.spec import JobSpec

# Placement doesn't depend on these, so the preview needn't wait for them.
_STAND_INS = {"command": "true", "base_model": "model", "dataset": "data", "file": "command: 'true'"}


@never_cache
def submit(request: HttpRequest) -> HttpResponse:
    member(request)
    form = SubmitForm(request.POST or None, initial=_initial(request))
    if form.is_valid():
        try:
            spec = _spec_of(form)
            # A double click is one job. A form that was edited and sent again is another.
            key = form.cleaned_data["key"] and f"{form.cleaned_data['key']}:{submission.fingerprint(spec)}"
            send = submission.submit_sweep if spec.sweep else submission.submit
            return redirect(send(person(request), spec, key))
        except InvalidInput as error:
            form.blame(error)
    return render(
        request, "dashboard/submit.html", {"form": form, "page": "submit"}, status=422 if form.errors else 200
    )


def _cloned(request: HttpRequest) -> dict[str, Any] | None:
    job, sweep = request.GET.get("job", ""), request.GET.get("sweep", "")
    if is_id(job):
        return dict(lookup.open_job(request, int(job)).spec)
    return dict(lookup.readable(request, any_sweep(int(sweep))).spec) if is_id(sweep) else None


def _initial(request: HttpRequest) -> dict[str, Any]:
    """Fill the fields in from a cloned job. One that they can't hold opens as a job file."""
    kind = request.GET.get("kind", "command")
    if (job := _cloned(request)) is None:
        return {"kind": kind}
    return (clones.as_fields(job) if kind != "file" else None) or clones.as_file(job)


def _spec_of(form: SubmitForm) -> JobSpec:
    """Read the job. A fine-tune whose card fields were left empty keeps its card, if it can have one."""
    spec, given = form.spec(), form.cleaned_data
    if given["kind"] != "adapter" or given["gpus"] or spec.resources is None or spec.resources.gpus:
        return spec
    with_card = JobSpec.parse(with_changes(spec.to_json(), {"resources.vram": "auto"}))
    return with_card if sizing.could_have_a_card(with_card) else spec


def _on_cpu(form: SubmitForm, spec: JobSpec) -> str:
    """Say why a fine-tune would get no card, in terms of the form's own fields."""
    if form.cleaned_data["kind"] == "file":
        return describe.on_cpu(spec.to_json())
    if form.cleaned_data["gpus"]:
        return "It trains on the CPU, as GPUs is 0. For a card, leave GPUs empty."
    return "It trains on the CPU, as no node that it may run on has a card."


@require_POST
def preview(request: HttpRequest) -> HttpResponse:
    form = SubmitForm(
        _STAND_INS | {name: value for name, value in request.POST.items() if str(value).strip()}
    )
    context: dict[str, object] = {
        "problems": [f"{name}: {errors[0]}" for name, errors in form.errors.items()]
    }
    if form.is_valid():
        try:
            spec = _spec_of(form)
            context |= {"preview": submission.preview(person(request), spec), "on_cpu": _on_cpu(form, spec)}
        except InvalidInput as error:
            context["problems"] = str(error).splitlines()
    return render(request, "dashboard/submit_preview.html", context)
