"""The pages on projects, data sets, people, destinations and the audit trail. Their forms call the API."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from fleet.accounts import users
from fleet.accounts.auth import admin, person
from fleet.accounts.models import User
from fleet.api import datasets as datasets_api
from fleet.api import projects as projects_api
from fleet.api.users import AuditFilter
from fleet.dashboard.views.filters import Window, filters_of
from fleet.dashboard.views.live import render_live
from fleet.jobs.models import Project, ProjectPolicy
from fleet.jobs.models.projects import DEFAULT
from fleet.notifications.models import Destination
from fleet.serializers.lab_serializer import LabSerializer
from gpufleet.states import Role


@never_cache
def projects(request: HttpRequest) -> HttpResponse:
    page = Window.of(request, "projects", projects_api.projects().order_by("name"), 100)
    shown = list(map(LabSerializer().project, page.rows))
    context = {"pages": page, "projects": shown, "policy": ProjectPolicy.current(), **_of_default()}
    return render_live(request, "projects", context)


def _of_default() -> dict[str, bool]:
    return {"has_default": Project.objects.filter(name=DEFAULT).exists()}


@never_cache
def project(request: HttpRequest, name: str) -> HttpResponse:
    row, user = projects_api.project_named(name), person(request)
    others = Project.objects.exclude(name__in=[name, DEFAULT]).order_by("name")
    context = {
        "project": projects_api.show_project(row),
        "manages": row.is_managed_by(user),
        "secrets": row.secrets.order_by("name") if row.takes_jobs_of(user) else None,
        "others": User.objects.filter(is_active=True).order_by("username").values_list("username", flat=True),
        "roles": list(Role),
        "targets": [DEFAULT, *(one.name for one in others)],
        "sharers": [one.name for one in others if one.draws_on == name],
        **_of_default(),
    }
    return render_live(request, "project", context)


@never_cache
def datasets(request: HttpRequest) -> HttpResponse:
    told = datasets_api.paths_found()
    found = [datasets_api.show_dataset(one, told) for one in datasets_api.datasets()]
    edited = next((one for one in found if one.name == request.GET.get("edit")), None)
    return render_live(request, "datasets", {"datasets": found, "edited": edited})


@never_cache
def people(request: HttpRequest) -> HttpResponse:
    admin(request)
    page = Window.of(request, "people", User.objects.order_by("-is_active", "username"), 100)
    context = {"pages": page, "people": list(map(LabSerializer().person, page.rows)), "roles": list(Role)}
    if request.GET.get("part") == "row":
        context["one"] = LabSerializer().person(users.named(request.GET.get("person", "")))
    return render_live(request, "people", context, parts=("live", "row"))


@never_cache
def destinations(request: HttpRequest) -> HttpResponse:
    admin(request)
    context = {"page": "destinations", "destinations": Destination.objects.order_by("name")}
    return render(request, "dashboard/destinations.html", context)


def audit(request: HttpRequest) -> HttpResponse:
    admin(request)
    filters = filters_of(request, AuditFilter)
    page = Window.of(request, "entries", filters.rows().order_by("-pk"), 100)
    return render(request, "dashboard/audit.html", {"page": "audit", "pages": page, "filters": filters})
