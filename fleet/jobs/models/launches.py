"""Launches, and the cards that they reserve."""

import uuid
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import Q
from django.utils import timezone

from fleet.core import sql
from fleet.inventory.models import WHOLE_CARD_PPM, Gpu, Node
from fleet.jobs.models.jobs import Attempt, Job, choices, reason_choices
from gpufleet.states import LaunchState

LIVE = [state.value for state in LaunchState if state != LaunchState.ENDED]
HOLDING = [state for state in LIVE if state != LaunchState.EXITED]


class Launches(models.QuerySet["Launch"]):
    def live(self) -> "Launches":
        return self.filter(state__in=LIVE)

    def holding(self) -> "Launches":
        """Keep the launches whose processes aren't gone yet."""
        return self.filter(state__in=HOLDING)

    def of_jobs(self) -> "Launches":
        """Leave out base launches."""
        return self.filter(base_key="")


class Launch(models.Model):
    """One supervised process tree on one node. It owns its reservations.

    A gang's attempt has a launch on each node. Jobs that share a base model each have an attached launch,
    with its own log, files and ending, which reserves nothing. Their base launch holds the model and the
    reservation for them all, and has no attempt of its own.
    """

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    node = models.ForeignKey(Node, models.PROTECT, related_name="launches")
    attempts = models.ManyToManyField(Attempt, related_name="launches")
    placed_at = models.DateTimeField(default=timezone.now)
    rank = models.PositiveIntegerField(default=0)
    cpus = models.FloatField()
    ram_mb = models.PositiveIntegerField(default=0)
    caps_ram = models.BooleanField(default=True, help_text="Not where the RAM is only an estimate.")
    base_launch = models.ForeignKey(
        "self",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="attached_launches",
        db_column="carrier_id",
    )
    base_key = models.CharField(
        max_length=64, blank=True, help_text="Of a base launch: which jobs may attach to it."
    )
    lease_s = models.FloatField(null=True, blank=True, help_text="Only a job that may move has one.")

    # Desired
    stop_reason = models.CharField(max_length=40, choices=reason_choices, blank=True, help_text="Empty: run.")
    stop_detail = models.TextField(blank=True)
    abandoned = models.BooleanField(default=False, help_text="Its attempts no longer wait for it.")

    # Observed
    state = models.CharField(max_length=20, choices=choices(LaunchState), default=LaunchState.PENDING.value)
    nonce = models.CharField(max_length=64, blank=True, help_text="Of the one worker folder that claimed it.")
    ready = models.BooleanField(default=False)
    reason = models.CharField(max_length=40, choices=reason_choices, blank=True)
    exited_at = models.DateTimeField(null=True, blank=True)
    exit_code = models.IntegerField(null=True, blank=True)
    stuck = models.TextField(blank=True)
    ram_used_mb = models.PositiveIntegerField(null=True, blank=True)
    log_deleted = models.BooleanField(default=False, help_text="By retention.")
    files_deleted = models.BooleanField(default=False, help_text="By retention, or by a person.")
    notices = models.JSONField(default=list, blank=True, help_text="The keys of those already recorded.")
    sealed = models.JSONField(
        default=dict, blank=True, help_text="Whole areas: a draft's subfolder; a workdir's deleted code."
    )
    kept = models.JSONField(default=dict, blank=True, help_text="What it left on its host, and until when.")

    objects = Launches.as_manager()

    class Meta:
        verbose_name_plural = "launches"
        ordering = ["rank"]
        indexes = [models.Index(fields=["state", "node"]), models.Index(fields=["node", "placed_at"])]

    def __str__(self) -> str:
        return f"{str(self.pk)[:8]} on {self.node}"

    @property
    def attempt(self) -> Attempt:
        """Return its attempt. A base launch gives its oldest attached launch's, if possible a running one."""
        if self.base_key:
            return min(self.attached_launches.all(), key=lambda one: (one.has_exited, one.attempt.pk)).attempt
        return self.own_attempt

    @cached_property
    def own_attempt(self) -> Attempt:
        """Return the attempt of a launch that is no base launch, as it was when first read."""
        return min(self.attempts.all(), key=lambda attempt: attempt.pk)

    @property
    def attempt_ids(self) -> list[int]:
        """List its attempt's id. A base launch has none."""
        return [] if self.base_key else [self.own_attempt.pk]

    @property
    def is_dispensable(self) -> bool:
        """Tell whether its job goes on without it.

        Once an elastic job trains, only rank 0 is needed. Any job goes on without a node that hung or was
        given back.
        """
        parallel = Attempt.objects.get(pk=self.attempt.pk).metrics.get("parallel") if self.rank else None
        if parallel is None:
            return False
        spared = [*parallel.get("hung_nodes", ()), *parallel.get("released_nodes", ())]
        return bool(self.job.parsed.min_nodes) or self.rank in spared

    @property
    def attached_count(self) -> int:
        return sum(not one.has_exited for one in self.attached_launches.all()) if self.base_key else 0

    @property
    def holder(self) -> "Launch":
        """Return the launch whose reservations it runs on."""
        return self.base_launch or self

    @property
    def job(self) -> Job:
        return self.attempt.job

    @property
    def has_exited(self) -> bool:
        return self.state in (LaunchState.EXITED, LaunchState.ENDED)


def with_jobs(*related: str, **where: Any) -> list[Launch]:
    """Read launches with their attempts, jobs and owners, oldest first. `where` is as in `fleet.core.sql`."""
    found = sql.joined(Launch, "attempts", "attempts__job", "attempts__job__owner", *related, **where)
    for launch, attempt, *_ in found:
        if attempt:
            launch.own_attempt = attempt
    return sorted((row[0] for row in found), key=lambda launch: launch.placed_at)


class Reservation(models.Model):
    """A card, or a share of one, that a launch holds. It counts until its launch's processes are gone."""

    launch = models.ForeignKey(Launch, models.CASCADE, related_name="reservations")
    gpu = models.ForeignKey(Gpu, models.PROTECT, related_name="reservations")
    vram_mb = models.PositiveIntegerField()
    ppm = models.PositiveIntegerField(help_text="Millionths of the card.")
    whole = models.BooleanField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["launch", "gpu"], name="reservation_once"),
            models.CheckConstraint(condition=Q(whole=False) | Q(ppm=WHOLE_CARD_PPM), name="whole_means_all"),
        ]

    def __str__(self) -> str:
        return f"{self.vram_mb} MiB of {self.gpu}"
