"""Which of the server's ports leads to which job."""

from django.db import models

from fleet.jobs.models import Job


class Address(models.Model):
    """To a browser each port is an origin of its own, which keeps a job's pages from all others."""

    port = models.PositiveIntegerField(primary_key=True)
    job = models.OneToOneField(Job, models.CASCADE, related_name="address")
    given_at = models.DateTimeField()

    class Meta:
        verbose_name_plural = "addresses"

    def __str__(self) -> str:
        return f"port {self.port}"
