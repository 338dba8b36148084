"""Users, their tokens, and the entries of the audit trail."""

from functools import cached_property
from typing import Any

from django.contrib.auth.models import AbstractUser
from django.core.validators import MaxValueValidator
from django.db import models
from django.utils import timezone

from gpufleet.states import Role


class User(AbstractUser):
    """A person with an account. An admin is a superuser."""

    read_only = models.BooleanField("viewer", default=False, help_text="They can look, and change nothing.")
    max_priority = models.PositiveSmallIntegerField(
        default=50, validators=[MaxValueValidator(100)], help_text="The highest that they may give a job."
    )
    max_gpus = models.PositiveIntegerField(
        "most cards", null=True, blank=True, help_text="At once, in all projects. Empty: no limit."
    )
    max_jobs = models.PositiveIntegerField(
        "most jobs", null=True, blank=True, help_text="Running at once, in all projects. Empty: no limit."
    )

    only_project = ""
    """For one request: the project that its token is limited to."""

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.is_staff = self.is_superuser
        self.read_only &= not self.is_superuser
        super().save(*args, **kwargs)

    @property
    def role(self) -> Role:
        return Role.ADMIN if self.is_superuser else Role.VIEWER if self.read_only else Role.MEMBER

    @property
    def highest_priority(self) -> int:
        return 100 if self.is_superuser else self.max_priority

    @cached_property
    def project_roles(self) -> dict[int, str]:
        return dict(self.memberships.values_list("project", "role"))


class Token(models.Model):
    class Kind(models.TextChoices):
        API = "api"
        LOGIN_LINK = "login_link"

    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    kind = models.CharField(max_length=20, choices=Kind, default=Kind.API)
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, editable=False)
    read_only = models.BooleanField(default=False)
    project = models.CharField(max_length=63, blank=True, help_text="The one project whose jobs it reaches.")

    def __str__(self) -> str:
        return f"{self.name} of {self.user}"


class AuditEntry(models.Model):
    at = models.DateTimeField(default=timezone.now)
    username = models.CharField(max_length=150, blank=True, db_index=True)
    text = models.TextField()
    address = models.CharField(max_length=64, blank=True)

    class Meta:
        verbose_name_plural = "audit entries"

    def __str__(self) -> str:
        return self.text
