"""The page for a user's own password, tokens, secrets and notifications."""

from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone
from django.views.decorators.cache import never_cache

from fleet.accounts import audit
from fleet.accounts.auth import person
from fleet.api.notifications import get_subscription
from fleet.api.tokens import tokens_of
from fleet.dashboard.views.live import render_live
from fleet.notifications.models import Destination


@never_cache
def account(request: HttpRequest) -> HttpResponse:
    user = person(request)
    form = (PasswordChangeForm if user.has_usable_password() else SetPasswordForm)(user, request.POST or None)
    for field in form.fields.values():
        field.widget.attrs.pop("autofocus", None)
    if form.is_valid():
        update_session_auth_hash(request, form.save())
        audit.record(user, "Set their password")
        messages.success(request, "Your password is set.")
        return redirect("account")
    context = {
        "password_form": form,
        "tokens": tokens_of(user).order_by("-pk"),
        "now": timezone.now(),
        "secrets": user.secrets.order_by("name"),
        "destinations": Destination.objects.order_by("name"),
        "wishes": get_subscription(request),
        "happenings": ("started", "succeeded", "failed", "cancelled"),
    }
    return render_live(request, "account", context, parts=("tokens",))
