from django.contrib import admin

from fleet.core.admin import ReadOnlyAdmin
from fleet.notifications.models import Destination, Message, Subscription

admin.site.register(Destination, ReadOnlyAdmin, list_display=("name", "service", "personal"))
admin.site.register(Subscription, ReadOnlyAdmin, list_display=("user", "notify", "notify_on"))
admin.site.register(Message, ReadOnlyAdmin, list_display=("title", "destination", "tries", "due_at"))
