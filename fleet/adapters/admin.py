"""The Django admin's list of adapters."""

from django.contrib import admin

from fleet.adapters.models import Adapter
from fleet.core.admin import ReadOnlyAdmin

admin.site.register(
    Adapter, ReadOnlyAdmin, list_display=("name", "base_model", "rank", "last_loss", "job", "created_at")
)
