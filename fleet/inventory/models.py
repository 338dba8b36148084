"""Nodes, their cards, data sets, join tokens, events and past readings."""

import logging
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models, transaction
from django.db.models import Q
from django.db.models.functions import Lower
from django.urls import reverse
from django.utils import timezone

from fleet.accounts import audit
from fleet.accounts.models import User
from gpufleet.fields import SLUG_PATTERN
from gpufleet.hours import zone_name

log = logging.getLogger("fleet.nodes")
WHOLE_CARD_PPM = 1_000_000
IDLE_AFTER = timedelta(minutes=15)
_SLUG = RegexValidator(rf"^{SLUG_PATTERN}\Z", "Use letters, digits, dots, dashes and underscores.")
_SPEEDS = [MinValueValidator(0.001), MaxValueValidator(1000)]


class Node(models.Model):
    # What an admin says. A worker never writes these.
    name = models.CharField(max_length=63, validators=[_SLUG])
    host = models.CharField(max_length=200, blank=True, help_text="Its host name or address, for reference.")
    labels = models.JSONField(default=dict, blank=True)
    slots = models.PositiveIntegerField(
        "job slots", null=True, blank=True, validators=[MinValueValidator(1)], help_text="Empty for no limit."
    )
    trust_everyone = models.BooleanField(
        default=False,
        help_text="Take everyone's jobs even though they run as the worker's own account, "
        "and can read whatever it can.",
    )
    declared_cpus = models.FloatField(
        "declared CPUs", null=True, blank=True, validators=[MinValueValidator(0.01)]
    )
    declared_ram_mb = models.PositiveIntegerField(
        "declared RAM (MiB)", null=True, blank=True, validators=[MinValueValidator(1)]
    )
    notes = models.TextField(blank=True)
    owner = models.ForeignKey(
        User,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="workstations",
        help_text="Whose workstation it is. Others' jobs leave when its owner needs it.",
    )
    hours = models.CharField(
        "lending hours",
        max_length=200,
        blank=True,
        help_text="When others may use it, such as 19:00-08:00; Sat-Sun. Empty: at any time.",
    )
    time_zone = models.CharField(
        max_length=200, blank=True, help_text="Of the hours, such as Europe/Berlin. Empty: the host's own."
    )
    reclaimed_until = models.DateTimeField(
        null=True, blank=True, editable=False, help_text="Its owner has taken it back until then."
    )
    cordon_reason = models.CharField(max_length=300, blank=True)
    cordoned_by_owner = models.BooleanField(default=False, editable=False)
    drain_at = models.DateTimeField(null=True, blank=True)
    quarantine_reason = models.TextField(blank=True)
    trusted_since = models.DateTimeField(default=timezone.now, help_text="Earlier failures are forgiven.")
    retired_at = models.DateTimeField(null=True, blank=True)

    # What its worker says.
    credential_digest = models.CharField(max_length=64, blank=True, db_index=True)
    machine = models.CharField(max_length=200, blank=True, help_text="Tells the worker from a copy of it.")
    facts = models.JSONField(default=dict, blank=True)
    fetches = models.JSONField(
        default=list, editable=False, help_text="Launches whose kept files are wanted."
    )
    reading = models.JSONField(default=dict, blank=True)
    last_seen_at = models.DateTimeField(null=True, blank=True)
    cards_found = models.BooleanField(default=False)
    online = models.BooleanField(default=False)

    # The latest upgrade of its worker that an admin asked for.
    upgrade_id = models.CharField(max_length=32, blank=True, editable=False)
    upgrade_state = models.CharField(max_length=16, blank=True, editable=False)
    upgrade_detail = models.TextField(blank=True, editable=False)

    revision = models.BigIntegerField(default=0, editable=False, help_text="New with each change to it.")

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(
                Lower("name"),
                name="node_name_unique",
                violation_error_message="A node has this name already.",
            ),
            models.CheckConstraint(condition=Q(slots=None) | Q(slots__gte=1), name="node_slots_positive"),
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("node", args=[self.name])

    @property
    def zone(self) -> str:
        """The time zone of its hours: the one that was set, else its host's, else UTC."""
        try:
            return zone_name(self.time_zone or self.facts.get("time_zone", "")) or "UTC"
        except ValueError:  # The host's zone database is newer than the server's.
            return "UTC"

    def is_run_by(self, user: User) -> bool:
        """Tell whether someone may cordon it and set its hours: an admin, or its owner unless a viewer."""
        return user.is_superuser or (user.pk == self.owner_id and not user.read_only)

    def note(self, text: str, by: User | None = None) -> None:
        """Record an event of the node, and an audit entry if a person caused it."""
        self.events.create(text=f"{text} ({by})" if by else text)
        transaction.on_commit(lambda: log.info("Node %s: %s", self.name, text, extra={"node": self.name}))
        if by:
            audit.record(by, f"Node {self}: {text}")


class Gpu(models.Model):
    """A card that a worker found, or one that an admin declared. Found cards stand in for declared ones."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="gpus")
    found = models.BooleanField(default=False)
    index = models.PositiveIntegerField(default=0)
    uuid = models.CharField("UUID", max_length=200, blank=True)
    type = models.CharField(max_length=200)
    vram_total_mb = models.PositiveIntegerField(
        "memory (MiB)", null=True, blank=True, validators=[MinValueValidator(1)]
    )
    unified = models.BooleanField(default=False, help_text="It shares the host's RAM.")
    mig_parent = models.CharField(max_length=200, blank=True)
    simulated = models.BooleanField(default=False)
    missing = models.BooleanField(default=False, help_text="The driver no longer lists it.")
    removed = models.BooleanField(default=False, help_text="Taken out of the node; kept for its history.")
    idle_since = models.DateTimeField(null=True, blank=True)
    owner_until = models.DateTimeField(
        null=True,
        blank=True,
        editable=False,
        help_text="Its node's owner was using it lately, so others keep off until then.",
    )

    usable_share = models.FloatField(
        null=True,
        blank=True,
        validators=[MinValueValidator(0.01), MaxValueValidator(1)],
        help_text="Of its memory, 0 to 1. Empty: 0.85, or 0.6 if unified.",
    )
    speed = models.FloatField(
        null=True,
        blank=True,
        validators=_SPEEDS,
        help_text="An RTX 4090 is 1. Empty: its selftest's, or its type's.",
    )
    tested_speed = models.FloatField(null=True, editable=False, help_text="By its latest selftest.")
    cordon_reason = models.CharField(max_length=300, blank=True)
    cordoned_by_owner = models.BooleanField(default=False, editable=False)
    booked_ppm = models.PositiveIntegerField(default=0, help_text="Millionths of it that launches hold.")

    class Meta:
        verbose_name = "card"
        ordering = ["node_id", "index", "pk"]
        constraints = [
            models.CheckConstraint(condition=Q(booked_ppm__lte=WHOLE_CARD_PPM), name="gpu_not_overbooked"),
            models.UniqueConstraint(fields=["node", "uuid"], condition=Q(found=True), name="gpu_found_once"),
        ]

    def __str__(self) -> str:
        return f"{self.node} card {self.index} ({self.type}{', simulated' if self.simulated else ''})"

    @property
    def long_idle_since(self) -> datetime | None:
        return self.idle_since if self.idle_since and timezone.now() > self.idle_since + IDLE_AFTER else None

    def clean(self) -> None:
        declared = Gpu.objects.filter(found=False, node__retired_at=None).exclude(pk=self.pk)
        if self.uuid and not self.found and (other := declared.filter(uuid__iexact=self.uuid).first()):
            raise ValidationError({"uuid": f"{other} has this UUID. Correct one of the two."})


class CardSpeed(models.Model):
    """The speed of a type of card, where it is not the built-in table's."""

    type = models.CharField(max_length=200, unique=True, help_text="Such as rtx-4090, or its NVML name.")
    speed = models.FloatField(
        null=True,
        blank=True,
        validators=_SPEEDS,
        help_text="An RTX 4090 is 1. It overrides the table and the measured speed.",
    )
    measured = models.FloatField(null=True, editable=False)
    tested = models.FloatField(null=True, editable=False, help_text="The median of its cards' selftests.")
    runs = models.PositiveIntegerField(default=0, editable=False)

    def __str__(self) -> str:
        return self.type


class Dataset(models.Model):
    name = models.CharField(max_length=63, unique=True)
    description = models.CharField(max_length=200, blank=True)

    class Meta:
        verbose_name = "data set"
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class DatasetPath(models.Model):
    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="paths")
    node = models.ForeignKey(
        Node, models.CASCADE, null=True, blank=True, help_text="Empty: every other node."
    )
    path = models.CharField(max_length=1000)

    class Meta:
        verbose_name = "data set path"
        constraints = [models.UniqueConstraint(fields=["dataset", "node"], name="dataset_once_a_node")]

    def __str__(self) -> str:
        return self.path


class JoinToken(models.Model):
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_by = models.ForeignKey(User, models.CASCADE)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()
    uses_left = models.PositiveIntegerField(default=1)

    def __str__(self) -> str:
        return f"join token {self.pk}"


class RefusedRequest(models.Model):
    """What a member last asked for that no node could ever give."""

    user = models.OneToOneField(User, models.CASCADE)
    request = models.JSONField()
    at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"refused request of {self.user}"


class NodeEvent(models.Model):
    node = models.ForeignKey(Node, models.CASCADE, related_name="events")
    at = models.DateTimeField(default=timezone.now)
    text = models.TextField()

    def __str__(self) -> str:
        return self.text


class Sample(models.Model):
    """The means of a node's readings over one period, by series."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="samples")
    period_s = models.PositiveIntegerField()
    start_s = models.BigIntegerField(help_text="Unix time.")
    means = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["node", "period_s", "start_s"], name="sample_once")]
        indexes = [models.Index(fields=["period_s", "start_s"])]

    def __str__(self) -> str:
        return f"{self.node} at {self.start_s}"
