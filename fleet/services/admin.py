"""The Django admin's list of services' ports."""

from django.contrib import admin

from fleet.core.admin import ReadOnlyAdmin
from fleet.services.models import Address

admin.site.register(Address, ReadOnlyAdmin, list_display=("port", "job", "given_at"))
