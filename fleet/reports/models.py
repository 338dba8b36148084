"""The table of daily usage."""

from django.db import models

from fleet.accounts.models import User
from fleet.jobs.models import Project


class DailyUsage(models.Model):
    """The sums of ended attempts, so that a report never reads the attempts themselves."""

    day = models.DateField(help_text="In UTC.")
    user = models.ForeignKey(User, models.PROTECT)
    project = models.ForeignKey(Project, models.PROTECT)
    simulated = models.BooleanField()
    allocated_s = models.FloatField(default=0, help_text="Card-seconds held.")
    measured_s = models.FloatField(default=0, help_text="Those of them on cards that say how busy they are.")
    used_s = models.FloatField(default=0)
    jobs = models.PositiveIntegerField(default=0, help_text="That were first placed on this day.")
    wait_s = models.FloatField(default=0)
    longest_wait_s = models.FloatField(default=0)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["day", "user", "project", "simulated"], name="usage_once_a_day")
        ]

    def __str__(self) -> str:
        return f"{self.user} in {self.project} on {self.day}"
