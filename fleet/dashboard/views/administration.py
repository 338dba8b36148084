"""The pages on projects, data sets, people, destinations and the audit trail. Their forms call the API."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.accounts import users
from fleet.accounts.auth import admin, person
from fleet.accounts.models import User
from fleet.api import datasets as datasets_api
from fleet.api import projects as projects_api
from fleet.api.users import AuditFilter
from fleet.dashboard.views.filters import Window, filters_of
from fleet.dashboard.views.live import render_live
from fleet.notifications.models import Destination
from gpufleet.states import Role


def projects(request: HttpRequest) -> HttpResponse:
    page = Window.of(request, "projects", projects_api.projects().order_by("name"), 100)
    context = {"page": "projects", "pages": page, "projects": list(map(projects_api.show_project, page.rows))}
    return render(request, "dashboard/projects.html", context)


def project(request: HttpRequest, name: str) -> HttpResponse:
    row, user = projects_api.project_named(name), person(request)
    context = {
        "page": "projects",
        "project": projects_api.show_project(row),
        "manages": row.is_managed_by(user),
        "secrets": row.secrets.order_by("name") if row.takes_jobs_of(user) else None,
        "others": User.objects.filter(is_active=True).order_by("username").values_list("username", flat=True),
        "roles": list(Role),
    }
    return render(request, "dashboard/project.html", context)


def datasets(request: HttpRequest) -> HttpResponse:
    found = list(map(datasets_api.show_dataset, datasets_api.datasets()))
    edited = next((one for one in found if one.name == request.GET.get("edit")), None)
    return render(
        request, "dashboard/datasets.html", {"page": "datasets", "datasets": found, "edited": edited}
    )


def people(request: HttpRequest) -> HttpResponse:
    admin(request)
    page = Window.of(request, "people", User.objects.order_by("-is_active", "username"), 100)
    context = {"pages": page, "people": list(map(users.show, page.rows)), "roles": list(Role)}
    return render_live(request, "people", context)


def destinations(request: HttpRequest) -> HttpResponse:
    admin(request)
    context = {"page": "destinations", "destinations": Destination.objects.order_by("name")}
    return render(request, "dashboard/destinations.html", context)


def audit(request: HttpRequest) -> HttpResponse:
    admin(request)
    filters = filters_of(request, AuditFilter)
    page = Window.of(request, "entries", filters.rows().order_by("-pk"), 100)
    return render(request, "dashboard/audit.html", {"page": "audit", "pages": page, "filters": filters})
