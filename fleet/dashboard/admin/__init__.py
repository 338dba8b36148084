"""Django's admin pages. The models listed here can be viewed there, but not changed."""

from django.apps import apps
from django.contrib import admin

from fleet.core.admin import ReadOnlyAdmin
from fleet.dashboard.admin import inventory, jobs, people  # noqa: F401 (they register their own pages)

_COLUMNS = {
    "accounts.AuditEntry": ("at", "username", "address", "text"),
    "inventory.Dataset": ("name", "description"),
    "inventory.DatasetPath": ("dataset", "node", "path"),
    "inventory.Gpu": (
        "node",
        "index",
        "type",
        "vram_total_mb",
        "found",
        "simulated",
        "missing",
        "cordon_reason",
    ),
    "inventory.NodeEvent": ("at", "node", "text"),
    "inventory.RefusedRequest": ("user", "at", "request"),
    "jobs.Artifact": ("path", "area", "launch", "size_bytes"),
    "jobs.Attempt": ("job", "number", "state", "reason", "exit_code", "started_at", "ended_at", "simulated"),
    "jobs.Decision": ("attempt", "__str__"),
    "jobs.Event": ("at", "job", "kind", "text"),
    "jobs.Launch": ("id", "node", "state", "stop_reason", "reason", "exit_code"),
    "jobs.Membership": ("project", "user", "role"),
    "jobs.MemoryEstimate": ("__str__", "answer", "peaks_mb", "created_at"),
    "jobs.ProjectPolicy": ("__str__", "create_by_naming"),
    "jobs.Reservation": ("launch", "gpu", "vram_mb", "whole"),
    "jobs.Sweep": ("id", "name", "owner", "submitted_at"),
    "jobs.Upload": ("sha256", "size_bytes", "uploaded_at"),
    "jobs.Usage": ("user", "card_seconds", "at"),
    "notifications.Destination": ("name", "service", "personal"),
    "notifications.Message": ("title", "destination", "tries", "due_at"),
    "notifications.Subscription": ("user", "notify", "notify_on"),
    "reports.DailyEnergy": ("day", "user", "project", "use", "joules"),
    "reports.EnergyPrice": ("per_kwh", "currency"),
    "reports.DailyUsage": ("day", "user", "project", "allocated_s", "jobs"),
    "vault.Secret": ("name", "user", "project", "updated_at"),
}
_FILTERS = {"inventory.Gpu": ("found", "simulated", "type"), "inventory.NodeEvent": ("node",)}

for label, columns in _COLUMNS.items():
    ordering = ["-pk"] if label.startswith("jobs.") else None
    options = {"list_display": columns, "list_filter": _FILTERS.get(label, ()), "ordering": ordering}
    admin.site.register(apps.get_model(label), ReadOnlyAdmin, **options)
