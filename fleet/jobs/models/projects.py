"""Projects, their members, and who may see or change a job."""

from collections.abc import Sequence
from typing import Any

from django.db import models
from django.urls import reverse

from fleet.accounts.models import User
from gpufleet.states import Role

DEFAULT = "default"
LIMITS = ("max_gpus", "max_cpus", "max_ram_mb", "max_jobs")


def _manages(user: User, project_id: int) -> bool:
    return user.is_superuser or (not user.read_only and user.project_roles.get(project_id) == Role.ADMIN)


def quota_holder(name: str, own_quota: bool, limits: Sequence[int | None]) -> str:
    """Return the name of the project whose quota a project's jobs count against."""
    return name if own_quota or any(most is not None for most in limits) else DEFAULT


class Project(models.Model):
    """Made by an admin, or when a job first names it. The limits are on what its jobs hold at once."""

    name = models.CharField(max_length=63, unique=True)
    max_gpus = models.PositiveIntegerField("most cards", null=True, blank=True)
    max_cpus = models.PositiveIntegerField("most CPUs", null=True, blank=True)
    max_ram_mb = models.PositiveIntegerField("most RAM (MiB)", null=True, blank=True)
    max_jobs = models.PositiveIntegerField("most jobs", null=True, blank=True)
    own_quota = models.BooleanField(
        default=False, help_text="Else, unless it has a limit, its jobs count against the quota of default."
    )
    members_only = models.BooleanField(default=False, help_text="Else anyone may submit to it.")

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("project", args=[self.name])

    @property
    def limits(self) -> list[int | None]:
        return [getattr(self, name) for name in LIMITS]

    @property
    def draws_on(self) -> str:
        return quota_holder(self.name, self.own_quota, self.limits)

    def takes_jobs_of(self, user: User) -> bool:
        if user.is_superuser:
            return True
        role = user.project_roles.get(self.pk)
        return role != Role.VIEWER and bool(role or not self.members_only)

    def is_managed_by(self, user: User) -> bool:
        return _manages(user, self.pk)


class ProjectPolicy(models.Model):
    """The lab's rules for projects. There is one row at most."""

    create_by_naming = models.BooleanField(
        default=True, help_text="A member's job may name a project that does not exist yet, which makes it."
    )

    class Meta:
        verbose_name_plural = "project policy"

    def __str__(self) -> str:
        return "project policy"

    @classmethod
    def current(cls) -> "ProjectPolicy":
        return cls.objects.first() or cls(pk=1)


class Membership(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, related_name="memberships")
    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=10, choices=[(role.value, role.value) for role in Role])

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "project"], name="member_once")]

    def __str__(self) -> str:
        return f"{self.user} in {self.project}"


class Owned:
    """Everyone sees the queue. Who sees more of a job or a sweep, and who may change it, is settled here."""

    owner_id: int
    project_id: int
    project: Any

    def _is_within_reach(self, user: User) -> bool:
        return not user.only_project or self.project.name == user.only_project

    def is_open_to(self, user: User) -> bool:
        """Tell whether the user may see its settings, log, metrics and files."""
        is_allowed = user.is_superuser or user.pk == self.owner_id or self.project_id in user.project_roles
        return is_allowed and self._is_within_reach(user)

    def is_owned_by(self, user: User) -> bool:
        """Tell whether the user may do what runs code in the owner's name."""
        is_allowed = user.is_superuser or (user.pk == self.owner_id and not user.read_only)
        return is_allowed and self._is_within_reach(user)

    def is_managed_by(self, user: User) -> bool:
        """Tell whether the user may cancel, pause or otherwise change it."""
        return (_manages(user, self.project_id) and self._is_within_reach(user)) or self.is_owned_by(user)
