"""The routes for notification destinations, and each user's subscription."""

from typing import Any

from django.http import HttpRequest
from ninja import Path, Query, Router, Status
from pydantic import Field

from fleet.accounts import audit
from fleet.accounts.auth import admin, member, person
from fleet.api import replacing
from fleet.core import changes
from fleet.core.errors import Refusal, find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.notifications import outbox, sending
from fleet.notifications.models import Destination, Subscription
from fleet.serializers import from_row
from fleet.vault import cipher
from gpufleet import schemas
from gpufleet.fields import Names, Slug, Strict, Text
from gpufleet.spec import Happenings

router = Router(tags=["notifications"])


class Address(Strict):
    url: Text = Field(max_length=4000, description="For Apprise. {email} and {username} are the recipient's.")


class Wishes(Strict):
    notify: Names = []
    notify_on: Happenings = Field([], description="If left out, succeeded and failed. If empty, none.")


def _named(name: str) -> Destination:
    missing = f"There is no destination {name!r:.70}. `gpufleet notify` lists them."
    return find(Destination.objects.all(), missing, name=name)


@router.get("/destinations", response=responses(schemas.Page[schemas.Destination]))
def list_destinations(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    """Their URLs hold passwords, so no route gives one back."""
    return query.page(Destination.objects.all(), lambda row: from_row(schemas.Destination, row))


@router.put("/destinations/{name}", response=responses(schemas.Destination))
def set_destination(request: HttpRequest, name: Path[Slug], body: Address) -> schemas.Destination:
    by, url = admin(request), body.url.strip()
    fields = {
        "service": sending.service_of(url),
        "sealed_url": cipher.seal(url),
        "personal": any(placeholder in url for placeholder in sending.PLACEHOLDERS),
    }
    with exclusive():
        old = Destination.objects.filter(name=name).first()
        replacing.check_is_wanted(request, bool(old), f"a destination {name} ({old and old.service})")
        at_first = fields | {"seen_event_id": outbox.latest_event_id()}
        destination, _ = Destination.objects.update_or_create(fields, at_first, name=name)
        before = f", in place of its earlier URL ({old.service})" if old else ""
        audit.record(by, f"Allowed notifications to {name} ({destination.service}){before}")
    return from_row(schemas.Destination, destination)


@router.delete("/destinations/{name}", response=responses(None, 204))
def delete_destination(request: HttpRequest, name: str) -> Status[None]:
    by = admin(request)
    _named(name).delete()
    audit.record(by, f"Removed the destination {name}")
    return Status(204, None)


@router.post("/destinations/{name}/test", response=responses(None, 204))
def test_destination(request: HttpRequest, name: str) -> Status[None]:
    """Sends a message now, as if to you."""
    by, destination = member(request), _named(name)
    audit.record(by, f"Sent a test to {destination}")
    if error := sending.send(destination, by, "A test from gpufleet", f"{by} asked for it."):
        raise Refusal(f"The test was not sent: {error}.")
    return Status(204, None)


@router.get("/me/notifications", response=responses(schemas.Subscription))
def get_subscription(request: HttpRequest) -> schemas.Subscription:
    row = Subscription.objects.filter(user=person(request)).first() or Subscription()
    return schemas.Subscription(notify=row.notify, notify_on=row.events)


@router.put("/me/notifications", response=responses(schemas.Subscription))
def set_subscription(request: HttpRequest, body: Wishes) -> schemas.Subscription:
    """For your jobs that have no `notify` of their own."""
    outbox.check_known(body.notify)
    with exclusive():
        old, muted = get_subscription(request), "notify_on" in body.model_fields_set and not body.notify_on
        Subscription.objects.update_or_create(body.model_dump() | {"muted": muted}, user=person(request))
        new = get_subscription(request)
        said = changes.between(*({"destinations": one.notify, "events": one.notify_on} for one in (old, new)))
        audit.record(person(request), f"Changed their notifications: {said or 'nothing'}")
    return new
