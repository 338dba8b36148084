from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from fleet import lifecycle
from fleet.accounts.auth import person
from fleet.core import notify
from fleet.core.admin import LockedAdmin, ReadOnlyAdmin
from fleet.jobs.models import (
    Artifact,
    Attempt,
    Decision,
    Event,
    Job,
    Launch,
    Membership,
    MemoryEstimate,
    Project,
    Reservation,
    Sweep,
    Upload,
    Usage,
)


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


for model, columns in {
    Attempt: ("job", "number", "state", "reason", "exit_code", "started_at", "ended_at", "simulated"),
    Launch: ("id", "node", "state", "stop_reason", "reason", "exit_code"),
    Reservation: ("launch", "gpu", "vram_mb", "whole"),
    Decision: ("attempt", "__str__"),
    Event: ("at", "job", "kind", "text"),
    Artifact: ("path", "area", "launch", "size_bytes"),
    Upload: ("sha256", "size_bytes", "uploaded_at"),
    Sweep: ("id", "name", "owner", "submitted_at"),
    MemoryEstimate: ("__str__", "answer", "peaks_mb", "created_at"),
    Membership: ("project", "user", "role"),
    Usage: ("user", "card_seconds", "at"),
}.items():
    admin.site.register(model, ReadOnlyAdmin, list_display=columns, ordering=["-pk"])
