"""Adding people, and changing what they may do."""

from typing import Annotated

from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from pydantic import AfterValidator, Field

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import notify
from fleet.core.errors import Refusal, find
from fleet.core.locking import exclusive
from gpufleet import schemas
from gpufleet.fields import Count, Line, Strict
from gpufleet.states import Role


def _address(text: str) -> str:
    try:
        if text:
            validate_email(text)
        return text
    except ValidationError:
        raise ValueError(f"{text!r:.60} is not an email address; correct it, or leave it empty") from None


Email = Annotated[Line, AfterValidator(_address)]


class Changes(Strict):
    role: Role | None = None
    email: Email | None = None
    active: bool | None = Field(None, description="False ends their logins and tokens, and keeps their jobs.")
    max_priority: Count | None = Field(None, ge=0, le=100)


class NewPerson(Changes):
    username: Line = Field(pattern=r"^[\w@+-][\w.@+-]{0,149}$")


def named(name: str) -> User:
    missing = f"There is no person {name!r:.70}. `gpufleet users` lists them."
    return find(User.objects.all(), missing, username__iexact=name)


def show(user: User) -> schemas.Person:
    return schemas.Person(
        username=user.username,
        email=user.email,
        role=user.role,
        active=user.is_active,
        max_priority=user.highest_priority,
        last_login=user.last_login,
    )


def add(by: User | None, new: NewPerson) -> User:
    """Add a user with no password, who logs in by a link or through single sign-on."""
    with exclusive():
        if User.objects.filter(username__iexact=User.normalize_username(new.username)).exists():
            raise Refusal(f"username: {new.username} is taken; choose another")
        user = User.objects.create_user(new.username)
        _apply(user, new)
        audit.record(by, f"Added {user} as {user.role}{'' if by else ', through single sign-on'}")
    return user


def change(by: User, user: User, changes: Changes) -> None:
    with exclusive():
        user.refresh_from_db()
        was_admin = user.is_superuser
        _apply(user, changes)
        if was_admin and not User.objects.filter(is_superuser=True, is_active=True).exists():
            raise Refusal(f"{user} is the last admin. Make someone else an admin first.")
        if changes.active is False:
            _revoke_access(user)
        said = ", ".join(f"{key} {value}" for key, value in changes.model_dump(exclude_none=True).items())
        audit.record(by, f"Changed {user}: {said or 'nothing'}")
        notify.changed(plan=True)


def _revoke_access(user: User) -> None:
    """Delete the user's tokens and sessions, so that reactivating them restores no stolen one."""
    user.tokens.all().delete()
    for session in Session.objects.all():
        if session.get_decoded().get(SESSION_KEY) == str(user.pk):
            session.delete()


def _apply(user: User, changes: Changes) -> None:
    if changes.role:
        user.is_superuser, user.read_only = changes.role == Role.ADMIN, changes.role == Role.VIEWER
    fields = {"email": changes.email, "is_active": changes.active, "max_priority": changes.max_priority}
    for name, value in fields.items():
        if value is not None:
            setattr(user, name, value)
    user.save()
