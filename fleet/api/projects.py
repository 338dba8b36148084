"""The routes for projects, their quotas and their members."""

import json
from typing import Annotated, Any

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Path, Query, Router, Schema
from pydantic import BeforeValidator, Field

from fleet.accounts import audit, users
from fleet.accounts.auth import admin, person
from fleet.api import replacing
from fleet.core import changes, notify
from fleet.core.errors import find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.jobs.models import Project, ProjectPolicy
from fleet.jobs.models.projects import DEFAULT
from fleet.lifecycle import lost_access
from fleet.maintenance import project_merge
from fleet.serializers import from_row
from fleet.serializers.lab_serializer import LabSerializer
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import Count, SizeMb, Slug, Strict
from gpufleet.schemas.lab import Merge
from gpufleet.schemas.lab import ProjectPolicy as Policy
from gpufleet.states import Role
from gpufleet.units import exact_size

router = Router(tags=["projects"])

_PROJECT = responses(schemas.Project)
_Limit = Annotated[Count, Field(ge=0, le=10**9)] | None
_DryRun = Annotated[bool, Field(description="Only say what it would do.")]
_Expose = Annotated[bool, Field(description="Go ahead even if someone can then see or use more.")]


class Quota(Strict):
    """The most that its jobs hold at once. What is left out has no limit."""

    gpus: _Limit = None
    cpus: _Limit = None
    ram: SizeMb | None = None
    jobs: _Limit = None


class ProjectChanges(Strict):
    quota: Annotated[Quota, BeforeValidator(lambda given: given or {})] | None = None
    own_quota: bool | None = Field(None, description="False: it draws on `default`'s. A limit makes it true.")
    members_only: bool | None = None


class PolicyChanges(Strict):
    create_by_naming: bool


class Consent(Schema):
    dry_run: _DryRun = False
    expose: _Expose = False


class MergeRequest(Strict):
    into: Slug
    dry_run: _DryRun = False
    expose: _Expose = False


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


def show_project(project: Project, **fields: Any) -> schemas.Project:
    return LabSerializer().project(project, **fields)


def _settings_of(project: Project) -> dict[str, object]:
    return {
        "most cards": project.max_gpus,
        "most CPUs": project.max_cpus,
        "most RAM": project.max_ram_mb and exact_size(project.max_ram_mb),
        "most jobs": project.max_jobs,
        "own quota": project.draws_on == project.name,
        "members only": project.members_only,
    }


@router.get("/projects", response=responses(schemas.Page[schemas.Project]))
def list_projects(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    return query.page(projects(), LabSerializer().project)


@router.get("/projects/{name}", response=_PROJECT)
def get_project(request: HttpRequest, name: str) -> schemas.Project:
    return show_project(project_named(name))


@router.put("/projects/{name}", response=_PROJECT)
def set_project(request: HttpRequest, name: Path[Slug], body: ProjectChanges) -> schemas.Project:
    """Makes it if it is new: with a quota of its own, and for its members only, unless the body differs."""
    by = admin(request)
    with exclusive():
        at_first = {"members_only": name != DEFAULT, "own_quota": True}
        project, is_new = Project.objects.get_or_create(name=name, defaults=at_first)
        replacing.check_is_wanted(request, not is_new, f"a project {name}")
        old = _settings_of(project)
        _apply(project, body)
        if is_new:
            audit.record(by, f"Made project {name}: {changes.listed(_settings_of(project))}")
        else:
            audit.record(
                by, f"Changed project {name}: {changes.between(old, _settings_of(project)) or 'nothing'}"
            )
        paused = lost_access.after_changing_project(project, by)
        notify.changed(plan=True)
    told = paused.for_answer() | ({"notice": f"Project {name} is new."} if is_new else {})
    return show_project(project_named(name), **told)


@router.patch("/projects/{name}", response=_PROJECT)
def change_project(request: HttpRequest, name: Path[Slug], body: ProjectChanges) -> schemas.Project:
    """Like PUT, but the project must exist, and a limit that is left out stays. Null lifts one."""
    admin(request)
    with exclusive():
        project = project_named(name)
        if body.quota:
            old = dict(zip(Quota.model_fields, project.limits, strict=True))
            given = {key: getattr(body.quota, key) for key in json.loads(request.body)["quota"] or ()}
            body = body.model_copy(update={"quota": body.quota.model_copy(update=old | given)})
        return set_project(request, name, body)


def _apply(project: Project, body: ProjectChanges) -> None:
    had_own = project.draws_on == project.name
    if quota := body.quota or (Quota() if body.own_quota is False else None):
        project.max_gpus, project.max_cpus = quota.gpus, quota.cpus
        project.max_ram_mb, project.max_jobs = quota.ram, quota.jobs
    has_limit = set(project.limits) != {None}
    if body.own_quota is False and (has_limit or project.name == DEFAULT):
        cause = (
            "a project with limits has its own quota; clear them" if has_limit else f"{DEFAULT} keeps its own"
        )
        raise InvalidInput(("own_quota", cause))
    project.own_quota = (had_own or has_limit) if body.own_quota is None else body.own_quota
    if body.members_only is not None:
        project.members_only = body.members_only
    project.save()


@router.delete("/projects/{name}", response=responses(Merge))
def delete_project(request: HttpRequest, name: str, query: Query[Consent]) -> Merge:
    """Its jobs and usage go to `default`, and the tokens that are limited to it are revoked."""
    by = admin(request)
    with exclusive():
        return project_merge.remove(project_named(name), by, **query.model_dump())


@router.post("/projects/{name}/merge", response=responses(Merge))
def merge_project(request: HttpRequest, name: str, body: MergeRequest) -> Merge:
    """Moves its jobs, sweeps, adapters, usage, secrets, members and tokens to another, and deletes it."""
    by = admin(request)
    with exclusive():
        if body.into == DEFAULT:
            Project.objects.get_or_create(name=DEFAULT)
        source, target = project_named(name), project_named(body.into)
        result = project_merge.merge(source, target, by, dry_run=body.dry_run, expose=body.expose)
        transaction.set_rollback(body.dry_run)
    return result


@router.get("/project-policy", response=responses(Policy))
def get_project_policy(request: HttpRequest) -> Policy:
    return from_row(Policy, ProjectPolicy.current())


@router.put("/project-policy", response=responses(Policy))
def set_project_policy(request: HttpRequest, body: PolicyChanges) -> Policy:
    by, what = admin(request), "making projects by naming them"
    with exclusive():
        policy = ProjectPolicy.current()
        said = changes.between({what: policy.create_by_naming}, {what: body.create_by_naming})
        policy.create_by_naming = body.create_by_naming
        policy.save()
        audit.record(by, f"Changed the project policy: {said or 'nothing'}")
    return from_row(Policy, policy)


@router.put("/projects/{name}/members/{username}", response=_PROJECT)
def set_member(request: HttpRequest, name: str, username: str, body: Member) -> schemas.Project:
    """Whoever is in a project, in any role, can read all of its jobs. A viewer's own are paused."""
    with exclusive():
        project, user = managed_project(request, name), users.named(username)
        old = user.project_roles.get(project.pk)
        project.memberships.update_or_create(user=user, defaults={"role": body.role})
        before = f", from {old}" if old else ""
        audit.record(person(request), f"Made {user} {body.role} of project {name}{before}")
        paused = lost_access.after_changing_project(project, person(request))
    return show_project(project_named(name), **paused.for_answer())


@router.delete("/projects/{name}/members/{username}", response=_PROJECT)
def remove_member(request: HttpRequest, name: str, username: str) -> schemas.Project:
    """Their queued jobs in it are paused."""
    by, paused = person(request), lost_access.Paused()
    with exclusive():
        project, user = managed_project(request, name), users.named(username)
        if project.memberships.filter(user=user).delete()[0]:
            audit.record(by, f"Removed {user} from project {name}")
            paused = lost_access.pause(
                project.jobs.filter(owner=user), by, f"{user} is out of project {name}"
            )
    return show_project(project_named(name), **paused.for_answer())
