"""The routes for projects, their quotas and their members."""

from typing import Annotated, Any

from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Path, Query, Router
from pydantic import BeforeValidator, Field

from fleet.accounts import audit, users
from fleet.accounts.auth import admin, person
from fleet.core import notify
from fleet.core.errors import find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.jobs.models import Project
from fleet.serializers import from_row
from gpufleet import schemas
from gpufleet.fields import Count, SizeMb, Slug, Strict
from gpufleet.states import Role

router = Router(tags=["projects"])

_PROJECT = responses(schemas.Project)
_Limit = Annotated[Count, Field(ge=0, le=10**9)] | None


class Quota(Strict):
    """The most that its jobs hold at once. What is left out has no limit."""

    gpus: _Limit = None
    cpus: _Limit = None
    ram: SizeMb | None = None
    jobs: _Limit = None


class ProjectChanges(Strict):
    quota: Annotated[Quota, BeforeValidator(lambda given: given or {})] | None = None
    members_only: bool | None = None


class Member(Strict):
    role: Role = Role.MEMBER


def projects() -> QuerySet[Project]:
    return Project.objects.prefetch_related("memberships__user")


def project_named(name: str) -> Project:
    return find(projects(), f"There is no project {name!r:.70}. `gpufleet projects` lists them.", name=name)


def managed_project(request: HttpRequest, name: str) -> Project:
    project = project_named(name)
    if not project.is_managed_by(person(request)):
        raise PermissionDenied(f"Only an admin of project {name} may do this. Ask one.")
    return project


def show_project(project: Project) -> schemas.Project:
    members = {one.user.username: one.role for one in project.memberships.all()}
    return from_row(schemas.Project, project, members=members)


@router.get("/projects", response=responses(schemas.Page[schemas.Project]))
def list_projects(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    return query.page(projects(), show_project)


@router.get("/projects/{name}", response=_PROJECT)
def get_project(request: HttpRequest, name: str) -> schemas.Project:
    return show_project(project_named(name))


@router.put("/projects/{name}", response=_PROJECT)
def set_project(request: HttpRequest, name: Path[Slug], body: ProjectChanges) -> schemas.Project:
    """Makes it if it is new, and then for its members only unless the body says otherwise."""
    by = admin(request)
    with exclusive():
        project, _ = Project.objects.get_or_create(name=name, defaults={"members_only": name != "default"})
        if quota := body.quota:
            project.max_gpus, project.max_cpus = quota.gpus, quota.cpus
            project.max_ram_mb, project.max_jobs = quota.ram, quota.jobs
        if body.members_only is not None:
            project.members_only = body.members_only
        project.save()
        audit.record(by, f"Set project {name}: {body.model_dump_json(exclude_none=True)}")
        notify.changed(plan=True)
    return get_project(request, name)


@router.put("/projects/{name}/members/{username}", response=_PROJECT)
def set_member(request: HttpRequest, name: str, username: str, body: Member) -> schemas.Project:
    """Whoever is in a project, in any role, can read all of its jobs."""
    project, user = managed_project(request, name), users.named(username)
    with exclusive():
        project.memberships.update_or_create(user=user, defaults={"role": body.role})
        audit.record(person(request), f"Made {user} {body.role} of project {name}")
    return get_project(request, name)


@router.delete("/projects/{name}/members/{username}", response=_PROJECT)
def remove_member(request: HttpRequest, name: str, username: str) -> schemas.Project:
    project, user = managed_project(request, name), users.named(username)
    if project.memberships.filter(user=user).delete()[0]:
        audit.record(person(request), f"Removed {user} from project {name}")
    return get_project(request, name)
