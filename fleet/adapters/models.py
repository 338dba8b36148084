"""The tables of trained adapters, and of those that are served."""

from django.db import models
from django.urls import reverse

from fleet.jobs.models import Artifact, Job


class Adapter(models.Model):
    """A trained adapter in PEFT's format. Its files are the artifacts that lie beside `weights`."""

    job = models.OneToOneField(Job, models.PROTECT, related_name="adapter")
    weights = models.ForeignKey(Artifact, models.PROTECT, related_name="+")
    name = models.CharField(max_length=200)
    base_model = models.CharField(max_length=500)
    base_revision = models.CharField(max_length=64, blank=True, help_text="Its commit on the Hub.")
    data_sha256 = models.CharField(max_length=64, blank=True)
    tags = models.JSONField(default=list, blank=True)
    rank = models.PositiveIntegerField()
    steps = models.PositiveIntegerField(null=True, blank=True)
    first_loss = models.FloatField(
        null=True, blank=True, help_text="The mean over the first tenth of the steps."
    )
    last_loss = models.FloatField(null=True, blank=True, help_text="The mean over the last tenth.")
    val_loss = models.FloatField(null=True, blank=True, help_text="On the held-out examples, at the end.")
    kept_step = models.PositiveIntegerField(
        null=True, blank=True, help_text="With keep: best, the step of its weights and validation loss."
    )
    rows_skipped = models.PositiveIntegerField(default=0)
    rows_cut = models.PositiveIntegerField(default=0)
    data_remarks = models.JSONField(default=list, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("adapter", args=[self.pk])


class ModelServer(models.Model):
    """The adapters that are served over one base. Its job ends when it is idle, and another follows."""

    key = models.CharField(max_length=64, unique=True, help_text="What its adapters have in common.")
    job = models.ForeignKey(Job, models.PROTECT, related_name="+", help_text="Its latest.")
    adapters = models.ManyToManyField(Adapter, related_name="model_servers")

    def __str__(self) -> str:
        return f"model server {self.pk}"
