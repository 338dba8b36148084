from django.contrib import admin

from fleet.core.admin import ReadOnlyAdmin
from fleet.vault.models import Secret

admin.site.register(Secret, ReadOnlyAdmin, list_display=("name", "user", "project", "updated_at"))
