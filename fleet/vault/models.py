"""The table of encrypted secrets."""

from django.db import models
from django.db.models import Q

from fleet.accounts.models import User
from fleet.jobs.models import Project


class Secret(models.Model):
    """A secret of either a user or a project."""

    name = models.CharField(max_length=200)
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="secrets")
    project = models.ForeignKey(Project, models.CASCADE, null=True, blank=True, related_name="secrets")
    sealed = models.TextField(editable=False)
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["user", "name"], name="own_secret_once"),
            models.UniqueConstraint(fields=["project", "name"], name="project_secret_once"),
            models.CheckConstraint(condition=Q(user=None) ^ Q(project=None), name="secret_has_one_holder"),
        ]

    def __str__(self) -> str:
        return f"{self.name} of {self.user or f'project {self.project}'}"
