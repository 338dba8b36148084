"""The limits of projects and people, for the scheduler."""

from dataclasses import dataclass

import scheduler
from fleet.accounts.models import User
from fleet.core import sql
from fleet.jobs.models import Project
from fleet.jobs.models.projects import DEFAULT, LIMITS, quota_holder


@dataclass(frozen=True)
class Limits:
    by_project: dict[str, scheduler.Quota]
    """The projects that have a limit."""
    by_user: dict[str, scheduler.Quota]
    """The people who have a limit, which counts their jobs in all projects."""
    draws_on: dict[str, str]
    """For each stored project, the one whose quota it uses: itself, or `default`."""

    def holder_of(self, project: str) -> str:
        """Return the project whose quota this one uses. One that is not stored yet uses `default`'s."""
        return self.draws_on.get(project, DEFAULT)


def load() -> Limits:
    projects = sql.values(Project, "name", "own_quota", *LIMITS)
    people = sql.values(User, "username", "max_gpus", "max_jobs")
    return Limits(
        by_project={name: scheduler.Quota(*most) for name, _, *most in projects if set(most) != {None}},
        by_user={
            name: scheduler.Quota(gpus=gpus, jobs=jobs)
            for name, gpus, jobs in people
            if (gpus, jobs) != (None, None)
        },
        draws_on={name: quota_holder(name, own_quota, most) for name, own_quota, *most in projects},
    )
