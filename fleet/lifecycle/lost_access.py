"""Pausing the jobs of people who may no longer run them."""

from dataclasses import dataclass, field
from typing import Any

from django.db.models import QuerySet

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import notify
from fleet.core.locking import exclusive
from fleet.jobs.models import Job, Project
from fleet.jobs.models.jobs import ACTIVE
from fleet.lifecycle import permissions
from fleet.lifecycle.jobs import QUEUED, record

_IDS_NAMED = 10


@dataclass
class Paused:
    queued: list[int] = field(default_factory=list)
    running: list[int] = field(default_factory=list)
    """These go on, but wait paused if they return to the queue."""

    @property
    def notice(self) -> str:
        """Say what happened to the jobs. Empty if there were none."""
        said = []
        if self.queued:
            said.append(f"Paused queued {named(self.queued)}, to be resumed or cancelled.")
        if self.running:
            said.append(f"Running {named(self.running)} will go on, but will not start again.")
        return " ".join(said)

    def for_answer(self) -> dict[str, Any]:
        return {"paused_jobs": self.queued, "notice": self.notice}


def named(ids: list[int]) -> str:
    more = f" and {len(ids) - _IDS_NAMED} more" * (len(ids) > _IDS_NAMED)
    return f"job{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:_IDS_NAMED]))}{more}"


def pause(jobs: QuerySet[Job], by: User, cause: str) -> Paused:
    """Pause those of the jobs that are queued or running. `cause` ends the sentence "Paused, as ..."."""
    paused = Paused()
    with exclusive():
        affected = jobs.filter(state__in=ACTIVE, paused=False)
        for pk, state in affected.order_by("pk").values_list("pk", "state"):
            (paused.queued if state == QUEUED else paused.running).append(pk)
            did = "Paused" if state == QUEUED else "It runs on, but will not start again"
            record(pk, "notice", f"{did}, as {cause}.")
        if affected.update(paused=True, forecast={}):
            audit.record(by, f"As {cause}: {paused.notice}")
            notify.changed(plan=True)
    return paused


def after_changing_person(user: User, by: User) -> Paused:
    """Pause the jobs that the person may no longer run."""
    projects = Project.objects.filter(jobs__owner=user, jobs__state__in=ACTIVE).distinct()
    closed = [one for one in projects if not permissions.may_run(user, one)]
    cause = f"{user} may no longer submit there" if user.is_active else f"{user} is switched off"
    return pause(user.jobs.filter(project__in=closed), by, f"{user} is a viewer" if user.read_only else cause)


def after_changing_project(project: Project, by: User) -> Paused:
    """Pause the project's jobs whose owners may no longer submit to it."""
    owners = User.objects.filter(jobs__project=project, jobs__state__in=ACTIVE).distinct()
    shut_out = [one for one in owners if not project.takes_jobs_of(one)]
    cause = f"project {project} takes no jobs of {', '.join(map(str, shut_out))}"
    return pause(project.jobs.filter(owner__in=shut_out), by, cause)
