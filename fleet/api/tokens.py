"""The routes for the caller's own account, tokens and login links."""

from datetime import timedelta
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router, Status
from pydantic import Field

import gpufleet
from fleet.accounts import audit, tokens, users
from fleet.accounts.auth import person
from fleet.accounts.models import Token, User
from fleet.core import changes
from fleet.core.errors import find
from fleet.core.pagination import Paging, responses
from fleet.jobs.models import Project
from fleet.serializers import from_row
from fleet.serializers.lab_serializer import LabSerializer, own_use
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import Line, Seconds, Slug, Strict

router = Router(tags=["account"])
MAX_TOKEN_LIFE_S = 366 * 86400


class TokenRequest(Strict):
    name: Line = Field(min_length=1, description="What it is for.")
    expires_in: Seconds = Field(90 * 86400, description="A year at most, except for an admin.")
    read_only: bool = Field(False, description="It can look and preview, and change nothing.")
    project: Slug | None = Field(None, description="It reaches this project's jobs, and nothing else.")


class OwnChanges(Strict):
    email: users.Email | None = Field(None, description="Empty to remove it.")


def tokens_of(user: User) -> QuerySet[Token]:
    return user.tokens.filter(kind=Token.Kind.API)


@router.get("/me", response=responses(schemas.Identity))
def get_me(request: HttpRequest) -> schemas.Identity:
    user = person(request)
    server = {"version": gpufleet.__version__, "server_time": timezone.now()}
    return from_row(schemas.Identity, user, admin=user.is_superuser, **server, **own_use(user))


@router.post("/login-links", response=responses(schemas.LoginLink, 201))
def create_login_link(request: HttpRequest) -> Status[schemas.LoginLink]:
    """A link that logs a browser in as you, once."""
    audit.record(person(request), "Made a login link for themselves")
    return Status(201, schemas.LoginLink(url=tokens.login_url(request, person(request))))


@router.patch("/me", response=responses(schemas.Person))
def change_me(request: HttpRequest, body: OwnChanges) -> schemas.Person:
    users.change(person(request), person(request), users.Changes(email=body.email))
    return LabSerializer().person(person(request))


@router.get("/tokens", response=responses(schemas.Page[schemas.Token]))
def list_tokens(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    """Your own."""
    return query.page(
        tokens_of(person(request)), lambda row: from_row(schemas.Token, row, project=row.project or None)
    )


@router.post("/tokens", response=responses(schemas.NewToken, 201))
def create_token(request: HttpRequest, body: TokenRequest) -> Status[schemas.NewToken]:
    user, now = person(request), timezone.now()
    if body.expires_in < 1 or (body.expires_in > MAX_TOKEN_LIFE_S and not user.is_superuser):
        raise InvalidInput(("expires_in", "must be from 1s to 366d"))
    if body.project and not Project.objects.filter(name=body.project).exists():
        raise InvalidInput(("project", f"there is no project {body.project}; `gpufleet projects` lists them"))
    limits = {"read_only": body.read_only, "project": body.project or ""}
    secret = tokens.issue_token(user, body.name[:100], now + timedelta(seconds=body.expires_in), **limits)
    row = user.tokens.get(digest=tokens.digest_of(secret))
    said = {"expires": row.expires_at, "read-only": row.read_only or None, "only project": row.project}
    audit.record(user, f"Made the token {row.name}: {changes.listed(said)}")
    return Status(201, from_row(schemas.NewToken, row, token=secret, project=body.project))


@router.delete("/tokens/{token_id}", response=responses(None, 204))
def revoke_token(request: HttpRequest, token_id: int) -> Status[None]:
    """One of yours. An admin may revoke anyone's."""
    user = person(request)
    rows = Token.objects.all() if user.is_superuser else tokens_of(user)
    token = find(rows, f"You have no token {token_id}. `gpufleet tokens` lists them.", pk=token_id)
    audit.record(user, f"Revoked the token {token}")
    token.delete()
    return Status(204, None)
