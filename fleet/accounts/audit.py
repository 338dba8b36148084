"""The audit trail: who did what, when, and from where."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from django.contrib.admin.models import LogEntry
from django.contrib.auth import signals
from django.db.models.signals import post_save
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse

from fleet.accounts.models import AuditEntry, User
from fleet.core import sql

MOST_CHARS = 4000
_address = ContextVar("address", default="")


def record(by: User | None, text: str, address: str = "") -> None:
    printable = "".join(char if char.isprintable() else "?" for char in text[:MOST_CHARS])
    sql.insert(
        AuditEntry(username=by.username if by else "", text=printable, address=address[:64] or _address.get())
    )


def remember_address(view: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Make the client's address available to `record` during each request. This is a middleware."""

    def middleware(request: HttpRequest) -> HttpResponse:
        token = _address.set(request.META.get("REMOTE_ADDR", "")[:64])
        try:
            return view(request)
        finally:
            _address.reset(token)

    return middleware


@receiver(signals.user_logged_in)
def _logged_in(user: User, **_: Any) -> None:
    record(user, "Logged in")


@receiver(signals.user_logged_out)
def _logged_out(user: User | None, **_: Any) -> None:
    if user:
        record(user, "Logged out")


@receiver(signals.user_login_failed)
def _failed_to_log_in(credentials: dict[str, Any], request: HttpRequest | None = None, **_: Any) -> None:
    """Record a failed login. An unknown name is left out, as it may be a password in the wrong box."""
    if not getattr(request, "axes_locked_out", False):
        known = User.objects.filter(username=credentials.get("username", "")).first()
        record(None, f"A login as {known or 'an unknown person'} failed")


@receiver(post_save, sender=LogEntry)
def _used_the_admin(instance: LogEntry, **_: Any) -> None:
    assert isinstance(instance.user, User)
    did = instance.get_change_message()
    if not instance.is_change():
        did = "deleted" if instance.is_deletion() else f"added, with {did}"
    kind = instance.content_type.name if instance.content_type else "row"
    record(instance.user, f"In the admin, {kind} {instance.object_repr}: {did}")
