"""The pages that list, show, compare and act on adapters."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST
from pydantic import ValidationError

from fleet.accounts.auth import person
from fleet.adapters import actions, registry, serving
from fleet.adapters.models import Adapter
from fleet.api import adapters as adapters_api
from fleet.dashboard.form_errors import problems_of
from fleet.dashboard.views.filters import Window, is_id, once_key
from fleet.dashboard.views.live import render_live
from fleet.dashboard.views.sweeps import CURVES
from fleet.jobs.models import Job
from fleet.serializers import job_serializer
from gpufleet import describe
from gpufleet.errors import UserError
from gpufleet.spec import JobSpec

PAGE_SIZE = 50
TRIES_SHOWN = 5
_LABELS = {"tags": "Tags", "prompt": "Prompt", "steps": "More steps", "lr": "Learning rate"}


def adapters(request: HttpRequest) -> HttpResponse:
    tag = request.GET.get("tag", "").strip()[:63]
    page = Window.of(request, "adapters", adapters_api.tagged(tag).order_by("-pk"), PAGE_SIZE)
    shown = [adapters_api.show_adapter(row, person(request)) for row in page.rows]
    return render_live(request, "adapters", {"rows": page, "adapters": shown, "tag": tag})


def adapter(request: HttpRequest, adapter_id: int) -> HttpResponse:
    return _page(request, adapters_api.any_adapter(adapter_id), {})


def _page(request: HttpRequest, row: Adapter, refusal: dict[str, Any]) -> HttpResponse:
    user = person(request)
    shown = adapters_api.show_adapter(row, user)
    context = {
        **refusal,
        "adapter": shown,
        "facts": describe.side_by_side([shown])[4:],
        "own": row.job.is_open_to(user),
        "acts": row.job.is_owned_by(user),
    }
    if context["own"]:
        children = Job.objects.select_related("owner", "project").filter(parents=row.job).order_by("-pk")[:50]
        tries = [job for job in children if actions.is_a_try(job) and job.is_open_to(user)][:TRIES_SHOWN]
        answered = zip(job_serializer.show_all(tries, user), map(actions.answers_of, tries), strict=True)
        context |= {"tries": list(answered), "card": registry.card_of(row)}
    if context["acts"] and (server := serving.in_service().filter(adapters=row).first()):
        context["server"] = job_serializer.show_job(server.job, user)
    return render_live(request, "adapter", context, parts=("tries", "serving"))


def compare(request: HttpRequest) -> HttpResponse:
    ids = [word for word in request.GET.getlist("id")[:CURVES] if is_id(word)]
    rows = adapters_api.adapters().filter(pk__in=ids).order_by("pk")
    found = [adapters_api.show_adapter(row, person(request)) for row in rows]
    if len(found) < 2:
        messages.error(request, "Tick two or more adapters to compare.")
        return redirect("adapters")
    labels = {one.job_id: f"Adapter {one.id}: {_shortened(one.name)}" for one in found}
    context = {
        "page": "adapters",
        "adapters": [(one, labels[one.job_id]) for one in found],
        "labels": labels,
        "rows": describe.side_by_side(found)[1:],
        "charted": [one.job_id for one in found],
        "cautions": describe.cautions(found),
    }
    return render(request, "dashboard/compare.html", context)


def _shortened(name: str) -> str:
    """Cut the middle out of a long name, as a sweep's adapters differ only in the last words."""
    return name if len(name) <= 44 else f"{name[:15]}…{name[-28:]}"


@require_POST
def act(request: HttpRequest, adapter_id: int) -> HttpResponse:
    """Tag, try, merge or continue an adapter, as the form's `action` says. A refused form keeps its text."""
    row, action = adapters_api.own_adapter(request, adapter_id), request.POST.get("action", "")
    try:
        return redirect(_act(request, row, action))
    except (UserError, ValidationError) as error:
        refusal = {"refused": action, "problems": problems_of(error, _LABELS)}
    response = _page(request, row, refusal)
    response.status_code = 422
    return response


def _act(request: HttpRequest, row: Adapter, action: str) -> Adapter | Job:
    """Do what the form asks, and return what to show next."""
    form = request.POST

    def submit(spec: JobSpec) -> Job:
        return actions.submit(row, spec, person(request), once_key(request, spec))

    match action:
        case "tag":
            tags = form.get("tags", "").replace(",", " ").split()
            adapters_api.set_tags(request, row.pk, adapters_api.Tags(tags=tags))
            messages.success(request, "The tags are saved.")
        case "try":
            asked = adapters_api.Prompt(prompt=form.get("prompt", "").replace("\r\n", "\n"))
            submit(actions.trying(row, asked.prompt, asked.max_new_tokens))
        case "merge":
            return submit(actions.merging(row))
        case "continue":
            changes = {name: form[name].strip() for name in ("steps", "lr") if form.get(name, "").strip()}
            return submit(actions.continuing(row, changes))
    return row
