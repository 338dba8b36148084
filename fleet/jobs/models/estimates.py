"""Estimates of a fine-tune's memory, which workers make on request."""

import hashlib
import json

from django.db import models

from fleet.accounts.models import User
from fleet.inventory.models import Node
from gpufleet.adapter_spec import AdapterSpec


class MemoryEstimate(models.Model):
    """A question about an adapter's memory, which a worker answers once for all of a person's jobs alike."""

    key = models.CharField(max_length=64, db_index=True)
    question = models.JSONField()
    env = models.JSONField(default=dict, blank=True)
    owner = models.ForeignKey(User, models.CASCADE)
    created_at = models.DateTimeField(auto_now_add=True)
    node = models.ForeignKey(Node, models.SET_NULL, null=True, blank=True, related_name="estimate_requests")
    asked_at = models.DateTimeField(null=True, blank=True)
    answer = models.JSONField(null=True, blank=True)
    peaks_mb = models.JSONField(default=dict, blank=True, help_text="Measured, by data set.")

    def __str__(self) -> str:
        return f"memory of {self.question['base_model']}"

    @staticmethod
    def peak_key(settings: AdapterSpec) -> str:
        """Name a job's data in `peaks_mb`, by every file and split that decides its examples' lengths."""
        splits = [settings.split, settings.eval_split]
        if len(settings.files) == 1 and not any(splits):
            return settings.datasets[0]
        return hashlib.sha256(json.dumps([settings.files, splits]).encode()).hexdigest()
