from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from fleet.accounts.auth import member, person
from fleet.dashboard.forms import SubmitForm
from fleet.dashboard.views.listing import is_id
from fleet.jobs import access, submission
from fleet.jobs.sweeps_api import any_sweep
from gpufleet.errors import InvalidInput
from gpufleet.jobfile import write_job

# Placement doesn't depend on these, so the preview needn't wait for them.
_STAND_INS = {"command": "true", "base_model": "model", "dataset": "data", "file": "command: 'true'"}


@never_cache
def submit(request: HttpRequest) -> HttpResponse:
    member(request)
    form = SubmitForm(request.POST or None, initial=_initial(request))
    if form.is_valid():
        try:
            spec = form.spec()
            # A double click is one job. A form that was edited and sent again is another.
            key = form.cleaned_data["key"] and f"{form.cleaned_data['key']}:{submission.fingerprint(spec)}"
            send = submission.submit_sweep if spec.sweep else submission.submit
            return redirect(send(person(request), spec, key))
        except InvalidInput as error:
            form.blame(error)
    return render(
        request, "dashboard/submit.html", {"form": form, "page": "submit"}, status=422 if form.errors else 200
    )


def _initial(request: HttpRequest) -> dict[str, str]:
    """A clone opens as a job file, which can say all that the job did."""
    job, sweep = request.GET.get("job", ""), request.GET.get("sweep", "")
    if is_id(job):
        return {"kind": "file", "file": write_job(access.open_job(request, int(job)).spec)}
    if is_id(sweep):
        return {"kind": "file", "file": write_job(access.readable(request, any_sweep(int(sweep))).spec)}
    return {"kind": request.GET.get("kind", "command")}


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
            context["preview"] = submission.preview(person(request), form.spec())
        except InvalidInput as error:
            context["problems"] = str(error).splitlines()
    return render(request, "dashboard/submit_preview.html", context)
