"""The admin pages for users and tokens."""

from django.contrib import admin, messages
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group
from django.db.models import QuerySet
from django.http import HttpRequest

from fleet.accounts import audit, tokens
from fleet.accounts.auth import person
from fleet.accounts.models import Token, User

admin.site.unregister(Group)


@admin.register(User)
class PersonAdmin(UserAdmin):  # type: ignore[type-arg]
    fieldsets = (
        (None, {"fields": ("username", "password", "first_name", "last_name", "email")}),
        ("Access", {"fields": ("is_active", "is_superuser", "read_only", "max_priority")}),
    )
    list_display = ("username", "email", "is_active", "is_superuser", "last_login")
    list_filter = ("is_active", "is_superuser")
    actions = ["make_login_links"]

    @admin.action(description="Make a one-time login link")
    def make_login_links(self, request: HttpRequest, users: QuerySet[User]) -> None:
        for user in users:
            audit.record(person(request), f"Made a login link for {user}")
            messages.info(request, f"{user}: {tokens.login_url(request, user)}")


@admin.register(Token)
class TokenAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Lists tokens, and revokes one by deleting it. Users make their own on the account page."""

    list_display = ("name", "user", "kind", "created_at", "expires_at")
    readonly_fields = ("user", "kind", "created_at")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False
