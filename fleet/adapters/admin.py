"""The Django admin's lists of adapters and model servers."""

from django.contrib import admin

from fleet.adapters.models import Adapter, ModelServer
from fleet.core.admin import ReadOnlyAdmin

admin.site.register(
    Adapter, ReadOnlyAdmin, list_display=("name", "base_model", "rank", "last_loss", "job", "created_at")
)
admin.site.register(ModelServer, ReadOnlyAdmin, list_display=("__str__", "job"))
