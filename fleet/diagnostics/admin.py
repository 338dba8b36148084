"""The admin pages of tests' results, which can be viewed but not changed."""

from django.contrib import admin

from fleet.core.admin import ReadOnlyAdmin
from fleet.diagnostics.models import LinkTest, Selftest

admin.site.register(Selftest, ReadOnlyAdmin, list_display=("at", "node", "device", "problem"))
admin.site.register(LinkTest, ReadOnlyAdmin, list_display=("at", "source", "target", "mbit_per_s", "failure"))
