from django.contrib import admin

from fleet.reports.models import DailyUsage
from fleet.web.admin import ReadOnlyAdmin

admin.site.register(DailyUsage, ReadOnlyAdmin, list_display=("day", "user", "project", "allocated_s", "jobs"))
