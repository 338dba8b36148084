"""Logging in by a one-time link."""

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_GET

from fleet.accounts import tokens


@login_not_required
@require_GET
def login_link(request: HttpRequest, secret: str) -> HttpResponse:
    if user := tokens.spend_login_link(secret):
        login(request, user, settings.LOGIN_BACKEND)
        if not (user.has_usable_password() or user.is_superuser or settings.SSO_HEADER):
            messages.info(request, f"Welcome, {user}. That link worked once, so set a password here.")
            return redirect("account")
    elif not request.user.is_authenticated:
        messages.error(request, "That link was used or has expired. `gpufleet open` prints a new one.")
    return redirect("fleet")
