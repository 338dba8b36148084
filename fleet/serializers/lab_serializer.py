"""People and projects as the API shows them, with their use of each limit."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from fleet.accounts.models import User
from fleet.cluster import held, limits
from fleet.jobs.models import Project
from fleet.serializers import from_row
from gpufleet import schemas
from gpufleet.schemas.lab import Held, Limit
from scheduler import Quota


class LabSerializer:
    """Reads the limits and what is held once, for any number of people and projects."""

    def __init__(self) -> None:
        self._limits, self._held = limits.load(), held.load()

    def person(self, user: User, **fields: Any) -> schemas.Person:
        rights = {"active": user.is_active, "max_priority": user.highest_priority}
        use = _use_of(user, self._held.by_user[user.pk])
        return from_row(schemas.Person, user, **rights, **use, **fields)

    def project(self, project: Project, **fields: Any) -> schemas.Project:
        holder = project.draws_on
        return from_row(
            schemas.Project,
            project,
            members={one.user.username: one.role for one in project.memberships.all()},
            held=self._held.by_project[project.name],
            limits=_against(self._limits.by_project.get(holder, Quota()), self._held_by_quota[holder]),
            **fields,
        )

    @cached_property
    def _held_by_quota(self) -> dict[str, Held]:
        sums: dict[str, Held] = defaultdict(Held)
        for name, own in self._held.by_project.items():
            sums[self._limits.holder_of(name)] += own
        return sums


def own_use(user: User) -> dict[str, Any]:
    """Return what one person holds, and their limits, without reading the others' launches."""
    return _use_of(user, held.load(user).by_user[user.pk])


def _use_of(user: User, own: Held) -> dict[str, Any]:
    return {"held": own, "limits": _against(Quota(gpus=user.max_gpus, jobs=user.max_jobs), own)}


def _against(quota: Quota, used: Held) -> list[Limit]:
    return [
        Limit(resource=name, most=most, held=amount)
        for name, amount in used
        if (most := getattr(quota, name)) is not None
    ]
