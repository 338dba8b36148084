"""The results of selftests and link tests. They outlive their jobs' logs and files."""

from django.db import models
from django.utils import timezone

from fleet.inventory.models import Node
from fleet.jobs.models import Job


class Selftest(models.Model):
    node = models.ForeignKey(Node, models.CASCADE, related_name="selftests")
    job = models.ForeignKey(Job, models.CASCADE, related_name="+")
    at = models.DateTimeField(default=timezone.now)
    problem = models.TextField(blank=True, help_text="Empty if it passed.")
    device = models.TextField(blank=True)
    cards = models.JSONField(default=list, blank=True)
    checks = models.JSONField(default=list, blank=True)
    versions = models.JSONField(default=dict, blank=True)

    def __str__(self) -> str:
        return f"selftest of {self.node}"


class LinkTest(models.Model):
    """One direction of a link test: `source` connected to `target`, and sent to it."""

    source = models.ForeignKey(Node, models.CASCADE, related_name="+")
    target = models.ForeignKey(Node, models.CASCADE, related_name="+")
    job = models.ForeignKey(Job, models.CASCADE, related_name="+")
    at = models.DateTimeField(default=timezone.now)
    address = models.CharField(max_length=200)
    port = models.PositiveIntegerField()
    interface = models.CharField(max_length=200, blank=True)
    latency_ms = models.FloatField(null=True, blank=True)
    mbit_per_s = models.FloatField(null=True, blank=True)
    failure = models.CharField(max_length=20, blank=True)
    problem = models.TextField(blank=True)
    warning = models.TextField(blank=True)

    def __str__(self) -> str:
        return f"link from {self.source} to {self.target}"
