"""Notification destinations, users' subscriptions, and the messages still to send."""

from django.db import models
from django.utils import timezone

from fleet.accounts.models import User


class Destination(models.Model):
    """An Apprise URL. Only admins add them, so that nobody else can make the server call an address."""

    name = models.CharField(max_length=63, unique=True)
    service = models.CharField(max_length=100)
    sealed_url = models.TextField(editable=False)
    personal = models.BooleanField(
        default=False, help_text="Its URL has the recipient's name or email in it."
    )
    seen_event_id = models.BigIntegerField(help_text="Job events up to this one have been looked at.")

    def __str__(self) -> str:
        return self.name


class Subscription(models.Model):
    """A user's default notifications, for jobs that set none of their own."""

    user = models.OneToOneField(User, models.CASCADE, primary_key=True, related_name="subscription")
    notify = models.JSONField(default=list, blank=True)
    notify_on = models.JSONField(default=list, blank=True, help_text="Empty: the usual events.")
    muted = models.BooleanField(default=False, help_text="They chose no event at all.")

    def __str__(self) -> str:
        return f"notifications of {self.user}"

    @property
    def events(self) -> list[str]:
        return [] if self.muted else self.notify_on or ["succeeded", "failed"]


class Message(models.Model):
    """A notification that is still to be sent."""

    destination = models.ForeignKey(Destination, models.CASCADE, related_name="messages")
    job = models.ForeignKey("jobs.Job", models.CASCADE, related_name="+")
    kind = models.CharField(max_length=20)
    title = models.TextField()
    body = models.TextField()
    tries = models.PositiveIntegerField(default=0)
    due_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.title
