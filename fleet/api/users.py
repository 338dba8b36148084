"""The admins' routes for users and the audit trail."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Field, Query, Router, Status

from fleet.accounts import tokens, users
from fleet.accounts.auth import admin
from fleet.accounts.models import AuditEntry, User
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.lifecycle import lost_access
from fleet.serializers import from_row
from fleet.serializers.lab_serializer import LabSerializer
from gpufleet import schemas
from gpufleet.fields import Line

router = Router(tags=["people"])


class AuditFilter(Paging):
    user: Line | None = None
    q: Line | None = Field(None, description="Text that the entry holds.")

    def rows(self) -> QuerySet[AuditEntry]:
        wanted = {"username": self.user, "text__icontains": self.q}
        return AuditEntry.objects.filter(**{lookup: value for lookup, value in wanted.items() if value})


@router.get("/users", response=responses(schemas.Page[schemas.Person]))
def list_users(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    admin(request)
    return query.page(User.objects.all(), LabSerializer().person)


@router.post("/users", response=responses(schemas.Invitation, 201))
def add_user(request: HttpRequest, body: users.NewPerson) -> Status[schemas.Invitation]:
    """Send them the link. It logs them in once, within a day."""
    return Status(201, _invite(request, users.add(admin(request), body)))


@router.patch("/users/{username}", response=responses(schemas.Person))
def change_user(request: HttpRequest, username: str, body: users.Changes) -> schemas.Person:
    """What is left out stays as it is. Jobs that they may no longer run are paused."""
    by, user = admin(request), users.named(username)
    with exclusive():
        users.change(by, user, body)
        paused = lost_access.after_changing_person(user, by)
    return LabSerializer().person(user, **paused.for_answer())


@router.post("/users/{username}/login-links", response=responses(schemas.Invitation, 201))
def invite_user(request: HttpRequest, username: str) -> Status[schemas.Invitation]:
    """For someone who has lost their link or their password."""
    by, user = admin(request), users.named(username)
    users.note_invitation(by, user)
    return Status(201, _invite(request, user))


@router.get("/audit", response=responses(schemas.Page[schemas.AuditEntry]))
def list_audit_entries(request: HttpRequest, query: Query[AuditFilter]) -> dict[str, Any]:
    """Newest first."""
    admin(request)
    return query.page(query.rows(), lambda row: from_row(schemas.AuditEntry, row), newest_first=True)


def _invite(request: HttpRequest, user: User) -> schemas.Invitation:
    url = tokens.login_url(request, user, tokens.SENT_LINK)
    return from_row(schemas.Invitation, LabSerializer().person(user), url=url)
