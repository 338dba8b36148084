"""The admin pages that cancel jobs and edit projects."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from fleet import lifecycle
from fleet.accounts.auth import person
from fleet.core import notify
from fleet.core.admin import LockedAdmin, ReadOnlyAdmin
from fleet.jobs.models import Job, Project


@admin.register(Job)
class JobAdmin(ReadOnlyAdmin):
    list_display = ("id", "name", "owner", "project", "state", "reason", "submitted_at")
    list_filter = ("state", "project", "owner")
    search_fields = ("name",)
    actions = ["cancel"]

    @admin.action(description="Cancel")
    def cancel(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        for job in jobs:
            lifecycle.cancel(job, person(request))


@admin.register(Project)
class ProjectAdmin(LockedAdmin):
    list_display = ("name", "max_gpus", "max_cpus", "max_ram_mb", "max_jobs")

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return ("name",) if obj else ()

    def save_model(self, *args: Any) -> None:
        super().save_model(*args)
        notify.changed(plan=True)
