"""The tables of daily usage and energy, and the price of energy."""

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


class DailyEnergy(models.Model):
    """Sums of the cards' readings. Processes add to them without the lock, so one key may have two rows."""

    class Use(models.TextChoices):
        JOBS = "jobs"
        IDLE = "idle"
        OUTSIDE = "outside"

    day = models.DateField(db_index=True, help_text="In UTC.")
    use = models.CharField(max_length=10, choices=Use)
    user = models.ForeignKey(User, models.PROTECT, null=True)
    project = models.ForeignKey(Project, models.PROTECT, null=True)
    simulated = models.BooleanField()
    card_s = models.FloatField(default=0, help_text="Card-seconds.")
    metered_s = models.FloatField(default=0, help_text="Those of them with a power reading.")
    joules = models.FloatField(default=0)
    watched_s = models.FloatField(default=0, help_text="Those of them with a reading of how busy it was.")
    unused_s = models.FloatField(default=0, help_text="Those of them in which it was not busy.")
    unused_joules = models.FloatField(default=0)

    class Meta:
        verbose_name_plural = "daily energy"

    def __str__(self) -> str:
        return f"{self.user or self.use} on {self.day}"


class EnergyPrice(models.Model):
    """The price of electricity. There is one row, or none."""

    per_kwh = models.FloatField("price per kWh")
    currency = models.CharField(max_length=12)

    def __str__(self) -> str:
        return f"{self.per_kwh:g} {self.currency} per kWh"
