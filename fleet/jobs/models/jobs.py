"""Jobs, with their sweeps, attempts, decisions and events."""

from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from fleet.accounts.models import User
from fleet.jobs.kind import KINDS, JobKind, kind_named
from fleet.jobs.models.estimates import MemoryEstimate
from fleet.jobs.models.projects import Owned, Project
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec
from gpufleet.states import JobState, Reason

ACTIVE = (JobState.QUEUED, JobState.RUNNING)


def choices(values: type[StrEnum]) -> list[tuple[str, str]]:
    return [(value.value, value.value.replace("_", " ")) for value in values]


def reason_choices() -> list[tuple[str, str]]:
    """List the reasons. Fields are given the function, so that a new reason needs no migration."""
    return choices(Reason)


class Usage(models.Model):
    """A person's card-seconds from ended attempts, decayed to `at`. It orders the queue."""

    user = models.OneToOneField(User, models.CASCADE, primary_key=True)
    card_seconds = models.FloatField(default=0)
    at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"usage of {self.user}"


class Sweep(Owned, models.Model):
    """Jobs that were submitted as one, and differ in a few values."""

    name = models.CharField(max_length=200)
    owner = models.ForeignKey(User, models.PROTECT, related_name="sweeps")
    project = models.ForeignKey(Project, models.PROTECT, related_name="sweeps")
    parents: "models.ManyToManyField[Job, Any]" = models.ManyToManyField(
        "Job", related_name="child_sweeps", blank=True, help_text="What all of its jobs run after."
    )
    max_parallel = models.PositiveIntegerField(null=True, blank=True)
    spec = models.JSONField(help_text="As submitted.")
    idempotency_key = models.CharField(max_length=200, blank=True)
    submitted_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "idempotency_key"], condition=~Q(idempotency_key=""), name="sweep_key_once"
            )
        ]

    def __str__(self) -> str:
        return f"sweep {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("sweep", args=[self.pk])


class Job(Owned, models.Model):
    name = models.CharField(max_length=200)
    is_named = models.BooleanField(default=False, help_text="Else its name is its command, and private.")
    kind = models.CharField(max_length=20, default="command")
    owner = models.ForeignKey(User, models.PROTECT, related_name="jobs")
    project = models.ForeignKey(Project, models.PROTECT, related_name="jobs")
    spec = models.JSONField(help_text="As submitted.")
    request = models.JSONField(help_text="What its next attempt asks the scheduler for.")
    priority = models.PositiveSmallIntegerField()
    parents = models.ManyToManyField("self", symmetrical=False, related_name="children", blank=True)
    idempotency_key = models.CharField(max_length=200, blank=True)
    sweep = models.ForeignKey(Sweep, models.PROTECT, null=True, blank=True, related_name="jobs")
    params = models.JSONField(default=dict, blank=True, help_text="Its own values in its sweep.")
    estimate = models.ForeignKey(MemoryEstimate, models.SET_NULL, null=True, blank=True, related_name="jobs")
    memory = models.JSONField(default=dict, blank=True, help_text="An adapter's estimate, once it is known.")
    booking = models.JSONField(default=dict, blank=True, help_text="The room that is kept for it, if booked.")

    state = models.CharField(max_length=20, choices=choices(JobState), default=JobState.QUEUED.value)
    reason = models.CharField(max_length=40, choices=reason_choices, blank=True)
    detail = models.TextField(blank=True)
    exit_code = models.IntegerField(null=True, blank=True)
    paused = models.BooleanField(default=False)
    cancel_requested = models.BooleanField(default=False)
    retries_used = models.PositiveIntegerField(default=0)
    revived = models.BooleanField(default=False, help_text="It was queued again after a node failed it.")
    avoid = models.JSONField(default=dict, blank=True, help_text="Node names, each with a Unix time.")
    left_out = models.JSONField(
        default=dict, blank=True, help_text="Paths not to bring back, each up to the attempt that it names."
    )

    submitted_at = models.DateTimeField(default=timezone.now)
    queued_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)

    wait = models.JSONField(default=dict, blank=True, help_text="Why it is queued; rewritten in place.")
    forecast = models.JSONField(default=dict, blank=True, help_text="Its expected times, as Unix times.")
    quote = models.JSONField(default=dict, blank=True, help_text="Its first forecast with a start in it.")

    class Meta:
        indexes = [
            models.Index(fields=["state", "id"]),
            models.Index(fields=["state", "-priority", "id"]),
            models.Index(fields=["ended_at"]),
            # A search reads these alone, and never the wide rows.
            models.Index(
                fields=["id", "name", "is_named", "kind", "state", "owner", "project"], name="job_search"
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "idempotency_key"], condition=~Q(idempotency_key=""), name="job_key_once"
            )
        ]

    def __str__(self) -> str:
        return f"{self.pk} {self.name}"

    def get_absolute_url(self) -> str:
        return reverse("job", args=[self.pk])

    spec_problem = ""
    """Set by `parsed`, if the stored spec is no longer valid."""

    @cached_property
    def parsed(self) -> JobSpec:
        """Parse the spec. An invalid one gives a stand-in that is never run, and sets `spec_problem`."""
        try:
            return JobSpec.parse(self.spec)
        except InvalidInput as error:
            said = "; ".join(str(error).splitlines())
            self.spec_problem = (
                f"Its stored settings are no longer valid ({said}). Correct them, and submit it again."
            )
            return JobSpec.parse({"command": "false"})

    @property
    def handler(self) -> JobKind:
        """Return the object that implements the job's kind."""
        return kind_named(self.parsed.kind)

    @property
    def active(self) -> bool:
        return self.state in ACTIVE

    @property
    def latest(self) -> "Attempt | None":
        return max(self.attempts.all(), key=lambda attempt: attempt.number, default=None)

    @property
    def limit_counts_from(self) -> datetime | None:
        """Return when its time limit began: at a booking's time, or else with its latest attempt."""
        if self.parsed.booked_until:
            return self.parsed.start_at
        return attempt.started_at if (attempt := self.latest) else None

    @property
    def has_retries_left(self) -> bool:
        return self.retries_used < self.parsed.retries

    @property
    def merges_files(self) -> bool:
        """Tell whether each of its nodes gets what the others saved. In an elastic job, one saves for all."""
        return bool(self.request["nodes"] > 1 and self.handler.saves_shards and not self.parsed.min_nodes)

    @classmethod
    def bookings(cls) -> "models.QuerySet[Job]":
        """Find the bookings that have not ended."""
        holds = [name for name in KINDS if not kind_named(name).runs_code]
        return cls.objects.filter(state__in=ACTIVE, kind__in=holds, spec__has_key="start_at")

    def name_for(self, user: User) -> str:
        return self.name if self.is_named or self.is_open_to(user) else f"job of {self.owner}"

    def dependants(self) -> "models.QuerySet[Job]":
        """Find the jobs that run after this one, by their own link or by their sweep's."""
        ids = [self.children.values("pk"), Job.objects.filter(sweep__parents=self).values("pk")]
        return Job.objects.filter(pk__in=ids[0].union(ids[1]))


class Attempt(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts")
    number = models.PositiveIntegerField()
    request = models.JSONField()
    state = models.CharField(
        max_length=20, choices=choices(JobState), default=JobState.RUNNING.value, db_index=True
    )
    reason = models.CharField(max_length=40, choices=reason_choices, blank=True, help_text="The first cause.")
    detail = models.TextField(blank=True)
    exit_code = models.IntegerField(null=True, blank=True)
    master_port = models.PositiveIntegerField()

    placed_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True, db_index=True)
    duration_s = models.FloatField(null=True, blank=True)
    progress = models.JSONField(default=dict, blank=True)
    metrics = models.JSONField(default=dict, blank=True, help_text="A digest of its metrics file.")
    sharers = models.PositiveIntegerField(default=1, help_text="The most jobs on its base model at once.")
    peak_vram_mb = models.PositiveIntegerField(null=True, blank=True)
    peak_ram_mb = models.PositiveIntegerField(null=True, blank=True)

    waited_s = models.FloatField(default=0, help_text="From being ready to being placed.")
    cards = models.FloatField(default=0, help_text="How many it holds now, counting shares as fractions.")
    cards_since = models.DateTimeField(null=True, blank=True, help_text="When that last changed, if ever.")
    earlier_card_s = models.FloatField(default=0, help_text="What it had held until then.")
    read_s = models.FloatField(default=0, help_text="For how long its cards have said how busy they are.")
    busy_s = models.FloatField(default=0, help_text="That time, weighted by how busy they were.")
    card_type = models.CharField(max_length=200, blank=True, help_text="Of its slowest card.")
    speed = models.FloatField(null=True, blank=True)
    simulated = models.BooleanField(default=False)
    quoted_p50_s = models.FloatField(
        null=True, blank=True, help_text="Its run time, as expected at the start."
    )
    quoted_p90_s = models.FloatField(null=True, blank=True)

    class Meta:
        ordering = ["job_id", "number"]
        indexes = [models.Index(fields=["master_port", "state"])]
        constraints = [
            models.UniqueConstraint(fields=["job", "number"], name="attempt_number_once"),
            models.UniqueConstraint(fields=["job"], condition=Q(state="running"), name="one_live_attempt"),
        ]

    def __str__(self) -> str:
        return f"job {self.job_id}, attempt {self.number}"

    def card_seconds(self, until: datetime) -> float:
        held_s = (until - (self.cards_since or self.placed_at)).total_seconds()
        return self.earlier_card_s + self.cards * max(0, held_s)

    @property
    def deadline(self) -> datetime:
        """Return when a started attempt's time is up. With an invalid spec, that is at once."""
        assert self.started_at
        spec = self.job.parsed
        return spec.booked_until or self.started_at + timedelta(seconds=spec.time_limit or 0)


class Decision(models.Model):
    """Why an attempt went where it did, as the scheduler said it then."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, primary_key=True, related_name="decision")
    placement = models.JSONField()

    def __str__(self) -> str:
        return str(self.placement["summary"])


class Event(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    kind = models.CharField(max_length=20)
    text = models.TextField()

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.text
