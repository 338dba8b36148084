"""The rows that name stored files: what people upload, and what jobs write."""

from django.db import models
from django.utils import timezone

from fleet.accounts.models import User
from fleet.jobs.models.launches import Launch


class Upload(models.Model):
    """Code or a data set, stored under its content hash."""

    sha256 = models.CharField(max_length=64, primary_key=True)
    size_bytes = models.BigIntegerField()
    readable_as = models.JSONField(default=list, blank=True, help_text="The formats and columns checked.")
    uploaders = models.ManyToManyField(
        User,
        related_name="uploads",
        help_text="They may use it, and so may the projects that they use it in.",
    )
    uploaded_at = models.DateTimeField(auto_now_add=True)
    used_at = models.DateTimeField(
        default=timezone.now, help_text="When it was last sent, or named by a job."
    )

    def __str__(self) -> str:
        return self.sha256

    @classmethod
    def register(cls, sha256: str, size_bytes: int, by: User) -> None:
        fields = {"size_bytes": size_bytes, "used_at": timezone.now()}
        cls.objects.update_or_create(fields, sha256=sha256)[0].uploaders.add(by)


class Artifact(models.Model):
    """A file from a launch's output or checkpoint folder."""

    launch = models.ForeignKey(Launch, models.CASCADE, related_name="artifacts")
    area = models.CharField(max_length=20, help_text="output, checkpoint, or a checkpoint's draft.")
    path = models.CharField(max_length=1100)
    sha256 = models.CharField(max_length=64, db_index=True)
    size_bytes = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["launch", "area", "path"], name="artifact_once")]

    def __str__(self) -> str:
        return self.path
