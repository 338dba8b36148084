"""Merging a project into another, and removing one."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from fleet import lifecycle
from fleet.accounts import audit
from fleet.accounts.models import Token, User
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.jobs.models import Job, Project
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.models.projects import DEFAULT
from fleet.lifecycle import edits, lost_access
from fleet.reports.daily_usage import Sums
from fleet.reports.models import DailyEnergy, DailyUsage
from fleet.services import addresses
from fleet.vault import cipher
from gpufleet.describe import counted
from gpufleet.schemas.lab import Merge
from gpufleet.states import Role

_AT_ONCE = 500


def merge(source: Project, target: Project, by: User, *, dry_run: bool, expose: bool) -> Merge:
    """Move all that a project has into another, and delete it. Call under the lock.

    If that gives anyone access to more, it is refused unless `expose`.
    """
    if source.name in (DEFAULT, target.name):
        cause = "takes the jobs that name no project" if source.name == DEFAULT else "can't go into itself"
        raise Refusal(f"Project {source} {cause}. Choose another.")
    _check_secrets(source, target)
    result = Merge(into=target.name, effects=_effects(source, target), exposes=_exposures(source, target))
    if dry_run:
        return result.model_copy(update={"notice": "\n".join([*result.effects, *result.exposes])})
    if result.exposes and not expose:
        remedy = f"To accept that, send expose: true, or run `gpufleet projects merge {source} {target}`."
        raise Refusal(" ".join([*result.exposes, remedy]))
    done = f"Merged project {source} into {target}"
    audit.record(by, " ".join([f"{done}.", *result.effects, *result.exposes]))
    _move(source, target, by)
    paused = lost_access.after_changing_project(target, by)
    told = {"applied": True, "paused_jobs": paused.queued, "notice": f"{done}. {paused.notice}".strip()}
    return result.model_copy(update=told)


def remove(project: Project, by: User, *, dry_run: bool, expose: bool) -> Merge:
    """Delete a project with its list of members and its tokens. Its jobs and usage go to `default`."""
    with exclusive():
        if project.name != DEFAULT and (secret := project.secrets.first()):
            raise Refusal(
                f"Project {project} has the secret {secret.name}. Delete that, or merge the project."
            )
        tokens = Token.objects.filter(project=project.name)
        lost = [f"The token {one} is revoked." for one in tokens]
        lost += [f"{one.user} is no longer its {one.role}." for one in project.memberships.all()]
        had_jobs = project.jobs.exists()
        tokens.delete()
        project.memberships.all().delete()
        default, _ = Project.objects.get_or_create(name=DEFAULT)
        name, result = project.name, merge(project, default, by, dry_run=dry_run, expose=expose)
        effects = [*result.effects, *lost]
        if dry_run:
            transaction.set_rollback(True)
            notice = "\n".join([*effects, *result.exposes])
        else:
            audit.record(by, " ".join([f"Removed project {name}.", *lost]))
            notice = f"Project {name} is removed. {result.notice if had_jobs else ''}".strip()
    return result.model_copy(update={"effects": effects, "notice": notice})


def _check_secrets(source: Project, target: Project) -> None:
    theirs = {one.name: one.sealed for one in target.secrets.all()}
    for secret in source.secrets.filter(name__in=theirs):
        value = cipher.unseal(secret.sealed)
        if value is None or value != cipher.unseal(theirs[secret.name]):
            raise Refusal(f"Both projects have a secret {secret.name}, and they differ. Delete one first.")


def _roles(project: Project) -> dict[str, str]:
    return dict(project.memberships.order_by("user__username").values_list("user__username", "role"))


def _joining(source: Project, target: Project) -> dict[str, str]:
    """Return the people who would join the target, with their roles. None becomes its admin."""
    there = _roles(target)
    joining = {name: role for name, role in _roles(source).items() if name not in there}
    return {name: Role.MEMBER if role == Role.ADMIN else role for name, role in joining.items()}


def _shared_services(project: Project) -> list[int]:
    jobs = project.jobs.filter(state__in=ACTIVE, spec__has_key="service")
    return [job.pk for job in jobs if addresses.share_of(job) == "project"]


def _effects(source: Project, target: Project) -> list[str]:
    moved = {"job": source.jobs.count(), "sweep": source.sweeps.count(), "secret": source.secrets.count()}
    things = ", ".join(counted(count, noun) for noun, count in moved.items() if count)
    effects = [f"{target} gets {things} from {source}, with the adapters and usage."] if things else []
    effects += [f"{name} joins {target} as {role}." for name, role in _joining(source, target).items()]
    owners = User.objects.filter(jobs__project=source, jobs__state__in=ACTIVE).distinct()
    for owner in owners:
        if not target.takes_jobs_of(owner) and _joining(source, target).get(owner.username) != Role.MEMBER:
            effects.append(f"{owner} may not submit to {target}, so their queued jobs are paused.")
    if source.draws_on == source.name and set(source.limits) != {None}:
        effects.append(f"The quota of {source} is dropped; that of {target.draws_on} counts.")
    if booked := list(Job.bookings().filter(project=source).values_list("pk", flat=True)):
        effects.append(f"A booking over the new quota loses its cards: see {lost_access.named(booked)}.")
    return [*effects, f"Project {source} is deleted."]


def _exposures(source: Project, target: Project) -> list[str]:
    """Say who could see or use something after the merge that they can't now."""
    found = []
    for one, other in ((source, target), (target, source)):
        inside, outside = _roles(one), _roles(other)
        readers = [name for name in outside if name not in inside]
        if of_others := [name for name in readers if one.jobs.exclude(owner__username=name).exists()]:
            found.append(f"{', '.join(of_others)} will be able to read the jobs of {one}.")
        raised = [name for name, role in outside.items() if role != Role.VIEWER == inside.get(name)]
        users = ", ".join(readers + raised * (one == source))
        if users and (shared := _shared_services(one)):
            found.append(f"{users} will be able to use the shared {lost_access.named(shared)}.")
        if one.members_only and not target.members_only:
            users = "Everyone"
        secrets = ", ".join(one.secrets.order_by("name").values_list("name", flat=True))
        if users and secrets and one.members_only:
            found.append(f"{users} will be able to use, and so learn, the secrets of {one}: {secrets}.")
        if other.jobs.exists():
            limited = Token.objects.filter(project=one.name)
            found += [f"The token {token} will also reach the jobs of {other}." for token in limited]
    return found


def _move(source: Project, target: Project, by: User) -> None:
    for pk in source.jobs.filter(state__in=ACTIVE).values_list("pk", flat=True):
        lifecycle.record(pk, edits.EDITED, f"Moved by {by} from project {source} to {target}.")
    _rename_in(source.jobs.all(), target)
    _rename_in(source.sweeps.all(), target)
    for row in DailyUsage.objects.filter(project=source):
        same = {"day": row.day, "user": row.user_id, "simulated": row.simulated}
        if twin := DailyUsage.objects.filter(project=target, **same).first():
            sums = Sums()
            for one in (row, twin):
                sums.add(one)
            DailyUsage.objects.filter(pk=twin.pk).update(**vars(sums))
            row.delete()
    for table in (DailyUsage, DailyEnergy):
        table.objects.filter(project=source).update(project=target)
    source.secrets.exclude(name__in=target.secrets.values("name")).update(project=target)
    for name, role in _joining(source, target).items():
        source.memberships.filter(user__username=name).update(project=target, role=role)
    Token.objects.filter(project=source.name).update(project=target.name)
    Project.objects.filter(pk=source.pk).delete()
    # Each process keeps running jobs with their nodes.
    invalidation.touch_all()


def _rename_in(rows: QuerySet[Any], target: Project) -> None:
    """Move jobs or sweeps. Their settings change too, or a rerun would make the old project again."""
    while batch := list(rows.only("spec", "project")[:_AT_ONCE]):
        for row in batch:
            row.project, row.spec = target, {**row.spec, "project": target.name}
        rows.bulk_update(batch, ["project", "spec"])
