"""Adding people, and changing what they may do."""

import re
from typing import Annotated, Any

from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import changes, notify
from fleet.core.errors import Refusal, find
from fleet.core.locking import exclusive
from gpufleet.fields import Count, Line, Strict
from gpufleet.states import Role

_USERNAME = r"[\w@+-][\w.@+-]{0,149}"
_LIMITS, _NO_LIMIT = ("max_gpus", "max_jobs"), "none"


def _address(text: str) -> str:
    try:
        if text:
            validate_email(text)
        return text
    except ValidationError:
        raise ValueError(f"{text!r:.60} is not an email address; correct it, or leave it empty") from None


Email = Annotated[Line, AfterValidator(_address)]


def _username(text: str) -> str:
    if not re.fullmatch(_USERNAME, text):
        allowed = "letters, digits and @ . + - _, with no space, and no dot at the start"
        raise ValueError(f"{text!r:.60} is not a valid username; use up to 150 {allowed}")
    return text


_Limit = Annotated[
    Annotated[Count, Field(ge=0, le=10**9)] | None,
    BeforeValidator(lambda given: None if given == _NO_LIMIT else given),
]


class Changes(Strict):
    role: Role | None = None
    email: Email | None = None
    active: bool | None = Field(
        None, description="False ends their logins and tokens, and pauses their queue."
    )
    max_priority: Count | None = Field(None, ge=0, le=100)
    max_gpus: _Limit = Field(None, description="Held at once, in all projects. Null removes the limit.")
    max_jobs: _Limit = Field(None, description="Running at once, in all projects. Null removes the limit.")

    @model_validator(mode="before")
    @classmethod
    def _keep_null_limits(cls, data: Any) -> Any:
        """Tell a limit that is null from one that is left out, which `Strict` would not."""
        if not isinstance(data, dict):
            return data
        return data | {key: _NO_LIMIT for key in _LIMITS if key in data and data[key] is None}


class NewPerson(Changes):
    username: Annotated[Line, AfterValidator(_username)] = Field(
        json_schema_extra={"pattern": f"^{_USERNAME}$"}
    )


def named(name: str) -> User:
    missing = f"There is no person {name!r:.70}. `gpufleet users` lists them."
    return find(User.objects.all(), missing, username__iexact=name)


def _settings_of(user: User) -> dict[str, object]:
    return {
        "role": user.role.value,
        "email": user.email,
        "active": user.is_active,
        "highest priority": user.max_priority,
        "most cards": user.max_gpus,
        "most jobs": user.max_jobs,
    }


def add(by: User | None, new: NewPerson) -> User:
    """Add a user with no password, who logs in by a link or through single sign-on."""
    with exclusive():
        if User.objects.filter(username__iexact=User.normalize_username(new.username)).exists():
            raise Refusal(f"username: {new.username} is taken; choose another")
        user = User.objects.create_user(new.username)
        at_first = _settings_of(user)
        _apply(user, new)
        given = {
            name: one for name, one in _settings_of(user).items() if name != "role" and one != at_first[name]
        }
        how = f", with {changes.listed(given)}" if given else ""
        audit.record(by, f"Added {user} as {user.role}{'' if by else ', through single sign-on'}{how}")
    return user


def change(by: User, user: User, wanted: Changes) -> None:
    with exclusive():
        user.refresh_from_db()
        old = _settings_of(user)
        is_admin = (wanted.role or user.role) == Role.ADMIN and wanted.active is not False
        check_an_admin_stays(user, is_admin)
        _apply(user, wanted)
        after_change(user)
        audit.record(by, f"Changed {user}: {changes.between(old, _settings_of(user)) or 'nothing'}")


def check_an_admin_stays(user: User, stays_admin: bool) -> None:
    """Raise `Refusal` if the last active admin would stop being one. Call under the lock."""
    admins = User.objects.filter(is_superuser=True, is_active=True).values_list("pk", flat=True)
    if not stays_admin and list(admins) == [user.pk]:
        raise Refusal(f"{user} is the last admin. Make someone else an admin first.")


def after_change(user: User) -> None:
    """Wake the planner. Delete a switched-off user's tokens and sessions, so that no stolen one revives."""
    if not user.is_active:
        user.tokens.all().delete()
        end_sessions(SESSION_KEY, str(user.pk))
    notify.changed(plan=True)


def end_sessions(key: str, value: str) -> None:
    for session in Session.objects.all():
        if session.get_decoded().get(key) == value:
            session.delete()


def note_invitation(by: User, user: User) -> None:
    """Record that an admin makes a login link for someone, or raise `Refusal` if it would not work."""
    if not user.is_active:
        raise Refusal(f"{user} is switched off, so no link would work. Switch them on first.")
    audit.record(by, f"Made a login link for {user}")


def _apply(user: User, wanted: Changes) -> None:
    if wanted.role:
        user.is_superuser, user.read_only = wanted.role == Role.ADMIN, wanted.role == Role.VIEWER
    fields = {"email": wanted.email, "is_active": wanted.active, "max_priority": wanted.max_priority}
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in (given | wanted.model_dump(include=set(_LIMITS), exclude_unset=True)).items():
        setattr(user, name, value)
    user.save()
