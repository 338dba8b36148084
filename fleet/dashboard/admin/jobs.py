"""The admin pages that cancel jobs and edit projects."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from pydantic import TypeAdapter, ValidationError

from fleet import lifecycle
from fleet.accounts.auth import person
from fleet.core import notify
from fleet.core.admin import LockedAdmin, OnlyChangesForm, ReadOnlyAdmin
from fleet.jobs.models import Job, Project
from fleet.lifecycle import lost_access
from gpufleet.errors import InvalidInput
from gpufleet.fields import Slug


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


class ProjectForm(OnlyChangesForm):
    def clean_name(self) -> str:
        try:
            return TypeAdapter(Slug).validate_python(self.cleaned_data["name"])
        except ValidationError as error:
            raise forms.ValidationError(str(InvalidInput.from_pydantic(error.errors()))) from None


@admin.register(Project)
class ProjectAdmin(LockedAdmin):
    """Edits projects. A project's own page removes or merges one, and says what goes with it."""

    form = ProjectForm
    list_display = ("name", "draws_on", "max_gpus", "max_cpus", "max_ram_mb", "max_jobs")

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return ("name",) if obj else ()

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, project: Project, form: Any, change: bool) -> None:
        super().save_model(request, project, form, change)
        if notice := lost_access.after_changing_project(project, person(request)).notice:
            messages.warning(request, notice)
        notify.changed(plan=True)
