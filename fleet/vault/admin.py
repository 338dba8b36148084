from django.contrib import admin

from fleet.vault.models import Secret
from fleet.web.admin import ReadOnlyAdmin

admin.site.register(Secret, ReadOnlyAdmin, list_display=("name", "user", "project", "updated_at"))
