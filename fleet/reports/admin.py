from django.contrib import admin

from fleet.core.admin import ReadOnlyAdmin
from fleet.reports.models import DailyUsage

admin.site.register(DailyUsage, ReadOnlyAdmin, list_display=("day", "user", "project", "allocated_s", "jobs"))
