"""The admin pages for users, tokens and locked names. They keep the same rules as the People page."""

from typing import Any

import axes.admin  # noqa: F401 (it registers the pages that are replaced here)
from axes.models import AccessAttempt, AccessFailureLog, AccessLog
from django.contrib import admin, messages
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.forms import UserChangeForm
from django.contrib.auth.models import Group
from django.db.models import QuerySet
from django.http import HttpRequest

from fleet.accounts import tokens, users
from fleet.accounts.auth import person
from fleet.accounts.models import Token, User
from fleet.core.admin import LockedAdmin, OnlyChangesForm, ReadOnlyAdmin
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.jobs.models.jobs import ACTIVE
from fleet.lifecycle import lost_access

# We use no groups, and of the logs of django-axes only the current locks.
admin.site.unregister([Group, AccessAttempt, AccessFailureLog, AccessLog])


class PersonForm(OnlyChangesForm, UserChangeForm):  # type: ignore[type-arg]
    def clean(self) -> dict[str, Any] | None:
        super().clean()
        is_admin = all(self.cleaned_data.get(name) for name in ("is_active", "is_superuser"))
        try:
            users.check_an_admin_stays(self.instance, is_admin)
        except Refusal as error:
            self.add_error(None, str(error))
        # The planner knows the owner of a queued or running job by name.
        if "username" in self.changed_data and self.instance.jobs.filter(state__in=ACTIVE).exists():
            self.add_error("username", "They have jobs queued or running. Rename them once those have ended.")
        return self.cleaned_data


@admin.register(User)
class PersonAdmin(LockedAdmin, UserAdmin):  # type: ignore[type-arg]
    form = PersonForm
    fieldsets = (
        (None, {"fields": ("username", "password", "first_name", "last_name", "email")}),
        ("Access", {"fields": ("is_active", "is_superuser", "read_only")}),
        ("Limits", {"fields": ("max_priority", "max_gpus", "max_jobs")}),
    )
    list_display = ("username", "email", "is_active", "is_superuser", "last_login")
    list_filter = ("is_active", "is_superuser")
    actions = ["make_login_links"]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        # UserAdmin opens a transaction here, and the lock must come before any.
        with exclusive():
            return super().add_view(request, *args, **kwargs)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, lacking, protected = super().get_deleted_objects(objs, request)
        if person(request) in objs:  # So one admin always stays.
            protected = [*protected, "Your own login. Ask another admin to delete your account."]
        return deleted, counts, lacking, protected

    def save_model(self, request: HttpRequest, user: User, form: Any, change: bool) -> None:
        super().save_model(request, user, form, change)
        users.after_change(user)
        if notice := lost_access.after_changing_person(user, person(request)).notice:
            messages.warning(request, notice)

    @admin.action(description="Make a one-time login link")
    def make_login_links(self, request: HttpRequest, chosen: QuerySet[User]) -> None:
        for user in chosen:
            try:
                users.note_invitation(person(request), user)
                messages.info(request, f"{user}: {tokens.login_url(request, user, tokens.SENT_LINK)}")
            except Refusal as error:
                messages.error(request, str(error))


@admin.register(Token)
class TokenAdmin(LockedAdmin):
    """Lists tokens, and revokes one by deleting it. Users make their own on the account page."""

    form = OnlyChangesForm
    list_display = ("name", "user", "kind", "created_at", "expires_at")
    readonly_fields = ("user", "kind", "created_at", "project")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False


@admin.register(AccessAttempt)
class WrongPasswordAdmin(LockedAdmin, ReadOnlyAdmin):
    """Lists names whose password was given wrongly. Deleting a name's rows unlocks it."""

    list_display = ("username", "attempt_time", "ip_address", "failures_since_start")
    fields = list_display

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return True
