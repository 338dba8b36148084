"""Base classes for the Django admin's pages."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest

from fleet.core.locking import exclusive


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """An admin page for rows that only `fleet.lifecycle` may change."""

    list_per_page, show_full_result_count = 50, False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class LockedAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """An admin page that saves and deletes under the lock, as `fleet.lifecycle` changes its rows too."""

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        with exclusive():
            return super().changeform_view(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        with exclusive():
            return super().delete_view(request, *args, **kwargs)
