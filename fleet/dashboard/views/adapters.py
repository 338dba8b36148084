"""The pages that list, show, compare and act on adapters."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from fleet.accounts.auth import person
from fleet.adapters import actions, registry, serving
from fleet.api import adapters as adapters_api
from fleet.dashboard.views.filters import Window, errors_as_messages, is_id
from fleet.dashboard.views.live import render_live
from fleet.dashboard.views.sweeps import CURVES
from fleet.jobs.models import Job
from fleet.serializers import job_serializer
from gpufleet import describe

PAGE_SIZE = 50
TRIES_SHOWN = 5


def adapters(request: HttpRequest) -> HttpResponse:
    tag = request.GET.get("tag", "")[:63]
    page = Window.of(request, "adapters", adapters_api.tagged(tag).order_by("-pk"), PAGE_SIZE)
    shown = [adapters_api.show_adapter(row, person(request)) for row in page.rows]
    return render_live(request, "adapters", {"rows": page, "adapters": shown, "tag": tag})


def adapter(request: HttpRequest, adapter_id: int) -> HttpResponse:
    row, user = adapters_api.any_adapter(adapter_id), person(request)
    shown = adapters_api.show_adapter(row, user)
    context = {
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
    """Tag, try, merge or continue an adapter, as the form's `action` says."""
    row, form = adapters_api.own_adapter(request, adapter_id), request.POST
    with errors_as_messages(request):
        match form.get("action"):
            case "tag":
                tags = form.get("tags", "").replace(",", " ").split()
                adapters_api.set_tags(request, adapter_id, adapters_api.Tags(tags=tags))
            case "try":
                prompt = form.get("prompt", "").replace("\r\n", "\n")
                adapters_api.try_adapter(request, adapter_id, adapters_api.Prompt(prompt=prompt))
            case "merge":
                return redirect(actions.submit(row, actions.merging(row), person(request)))
            case "continue":
                changes = {name: form[name] for name in ("steps", "lr") if form.get(name)}
                return redirect(actions.submit(row, actions.continuing(row, changes), person(request)))
    return redirect(row)
