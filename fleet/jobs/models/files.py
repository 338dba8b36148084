"""The rows that name stored files: what people upload, and what jobs write."""

import hashlib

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
    """A file from a launch's output, working or checkpoint folder."""

    launch = models.ForeignKey(Launch, models.CASCADE, related_name="artifacts")
    area = models.CharField(max_length=20, help_text="output, workdir, checkpoint, or a checkpoint's draft.")
    path = models.CharField(max_length=1100)
    sha256 = models.CharField(max_length=64, db_index=True)
    size_bytes = models.BigIntegerField()
    executable = models.BooleanField(default=False)
    modified_ns = models.BigIntegerField(null=True, blank=True)
    link = models.TextField(blank=True, help_text="Where it leads, if it is a symbolic link.")
    real_path = models.TextField(blank=True, help_text="Percent-encoded, if its path had to be escaped.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["launch", "area", "path"], name="artifact_once")]

    def __str__(self) -> str:
        return self.path

    @property
    def is_only_a_link(self) -> bool:
        """Tell whether its content is the link's text. A link to a file has that file's content instead."""
        return bool(self.link) and self.sha256 == hashlib.sha256(self.link.encode()).hexdigest()
