"""Storing a change to a job that is queued or running."""

from collections.abc import Sequence

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import notify
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.jobs.models import Event, Job, Launch
from fleet.jobs.storage import uploads
from fleet.lifecycle.jobs import BOOKED, ENDED_BADLY, QUEUED, cancel_descendants, record, record_booking

EDITED = "edited"
_REPLACED = ("name", "is_named", "project", "spec", "request", "priority", "estimate", "memory", "booking")


def apply(old: Job, new: Job, by: User, what: str, notes: Sequence[str] = ()) -> None:
    """Give a job the settings of the unsaved `new`, unless it has changed since `old` was read."""
    with exclusive():
        if old.state == QUEUED:
            uploads.renew(new.parsed)
            new.pk = old.pk
            new.handler.before_saving(new)
        unchanged = Job.objects.filter(pk=old.pk, state=old.state)
        if unchanged.values_list("spec", flat=True).first() != old.spec:
            raise Refusal(f"Job {old.pk} has just started, ended or been changed. Look at it, and try again.")
        changed = {name: getattr(new, name) for name in _REPLACED if getattr(new, name) != getattr(old, name)}
        unchanged.update(forecast={}, **changed)
        record(old.pk, EDITED, f"Edited by {by}: {what}.")
        for note in notes:
            record(old.pk, "notice", note)
        record_booking(old.pk, changed.get("booking", {}))
        audit.record(by, f"Edited job {old.pk}: {what}")
        if new.parsed.after != old.parsed.after:
            old.parents.set(new.parsed.after)
            for parent in old.parents.filter(state__in=ENDED_BADLY):
                cancel_descendants(parent.pk, parent.state)
        invalidation.touch(*Launch.objects.holding().filter(attempts__job=old).values_list("node", flat=True))
        notify.changed(plan=True)


def any_since(event_id: int) -> bool:
    """Tell whether a job was edited or booked after this event, which outdates a plan made then."""
    return Event.objects.filter(pk__gt=event_id, kind__in=(EDITED, BOOKED)).exists()
