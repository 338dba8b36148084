"""Turning job events into messages, and sending them. It polls, so a slow service delays no job."""

from datetime import timedelta

from django.conf import settings
from django.db.models import Max
from django.utils import timezone

from fleet import lifecycle
from fleet.core.errors import check_names
from fleet.core.locking import exclusive
from fleet.jobs.models import Event, Job
from fleet.jobs.models.jobs import ACTIVE
from fleet.notifications import sending
from fleet.notifications.models import Destination, Message, Subscription
from fleet.serializers.sweep_serializer import show_sweep
from gpufleet import describe, sweeps
from gpufleet.states import JobState

_ENDINGS = [state.value for state in JobState if state.ended]
RETRY_DELAYS = [timedelta(seconds=10), timedelta(minutes=2), timedelta(minutes=20)]
AT_ONCE = 500


def latest_event_id() -> int:
    return Event.objects.aggregate(last=Max("pk"))["last"] or 0


def check_known(names: list[str] | None) -> None:
    """Raise `InvalidInput` for a name that is not a destination."""
    check_names(names or [], Destination.objects.all(), "notify", "destination", "gpufleet notify allow")


def run_once() -> None:
    for destination in Destination.objects.all():
        _queue_messages(destination)
    due = Message.objects.filter(due_at__lte=timezone.now()).select_related("destination", "job__owner")
    for message in due.order_by("pk")[:AT_ONCE]:
        _deliver(message)


def _queue_messages(destination: Destination) -> None:
    """Store a message for each new event that someone wants at this destination."""
    new = Event.objects.filter(pk__gt=destination.seen_event_id, kind__in=["started", "warning", *_ENDINGS])
    events = list(new.select_related("job__owner__subscription", "job__sweep")[:AT_ONCE])
    if not events:
        return
    wanted = [(event, on) for event in events if (on := _subscribed_kinds(event.job, destination.name))]
    messages = [message for event, on in wanted if (message := _message_for(event)) and message.kind in on]
    with exclusive():
        unchanged = Destination.objects.filter(pk=destination.pk, seen_event_id=destination.seen_event_id)
        if unchanged.update(seen_event_id=events[-1].pk):
            destination.messages.add(*messages, bulk=False)


def _subscribed_kinds(job: Job, destination: str) -> list[str]:
    """Return the kinds of the job's events that go to this destination."""
    spec, usual = job.parsed, getattr(job.owner, "subscription", None) or Subscription()
    if destination not in (usual.notify if spec.notify is None else spec.notify):
        return []
    if usual.muted and spec.notify is None and not spec.notify_on:
        return []
    return ["warning", *(spec.notify_on or job.handler.notify_on or usual.events or Subscription().events)]


def _message_for(event: Event) -> Message | None:
    """Build an event's message. A sweep gets one only at its first start and its last end."""
    job = event.job
    if job.sweep is None:
        title = f"Job {job.pk} {event.kind}: {job.name}"
        body = f"{event.text}\n{_link(job.get_absolute_url())}"
        return Message(job=job, kind=event.kind, title=title, body=body)
    others = Event.objects.filter(job__sweep=job.sweep)
    if event.kind == "started":
        if others.filter(kind="started", pk__lt=event.pk).exists():
            return None
    elif (
        job.sweep.jobs.filter(state__in=ACTIVE).exists()
        or others.filter(kind__in=_ENDINGS, pk__gt=event.pk).exists()
    ):
        return None
    shown = show_sweep(job.sweep, job.owner)
    kind = event.kind if event.kind == "started" else _outcome(set(shown.counts))
    lines = [f"{describe.counts(shown)}."]
    if kind != "started" and (shown.sorted_by or "") in shown.leaderboard[0].metrics:
        lines.append(f"Best by {shown.sorted_by}: {sweeps.label(shown.leaderboard[0].params)}")
    body = "\n".join([*lines, _link(job.sweep.get_absolute_url())])
    return Message(job=job, kind=kind, title=f"Sweep {shown.id} {kind}: {shown.name}", body=body)


def _outcome(states: set[JobState]) -> str:
    return next(one for one in (JobState.FAILED, JobState.SUCCEEDED, JobState.CANCELLED) if one in states)


def _link(path: str) -> str:
    return f"{settings.PUBLIC_URL}{path}" if settings.PUBLIC_URL else ""


def _deliver(message: Message) -> None:
    """Send a message, and schedule a retry if that fails."""
    error = sending.send(message.destination, message.job.owner, message.title, message.body, message.kind)
    with exclusive():
        row = Message.objects.filter(pk=message.pk)
        if error and message.tries < len(RETRY_DELAYS):
            row.update(tries=message.tries + 1, due_at=timezone.now() + RETRY_DELAYS[message.tries])
        else:
            row.delete()
        if error and not message.tries:
            said = (
                f"A notification to {message.destination} failed, and is tried {len(RETRY_DELAYS)} more times"
            )
            lifecycle.record(message.job_id, "notice", f"{said}: {error}.")
