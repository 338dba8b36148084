"""The page behind a one-time login link."""

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_http_methods

from fleet.accounts import login_links, tokens
from fleet.accounts.models import Token


@login_not_required
@csrf_exempt  # The link is the proof.
@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def login_link(request: HttpRequest, secret: str) -> HttpResponse:
    if link := tokens.login_link(secret):
        if request.method == "POST":
            is_in = login_links.log_in_browser(request, link)
        elif login_links.is_from_program(request):
            is_in = login_links.log_in_program(request, link)
        else:
            return render(request, "accounts/link.html")
        if is_in:
            return _welcome(request, link)
    remedy = "Ask an admin for a new one, or run `gpufleet open`."
    if request.user.is_authenticated:
        messages.info(request, f"That link was used or has expired. You are logged in as {request.user}.")
    else:
        messages.error(request, f"That link was used or has expired. {remedy}")
    return redirect("fleet")


def _welcome(request: HttpRequest, link: Token) -> HttpResponse:
    """Take a person whom an admin sent the link, or a member with no password, to where they can set one."""
    user = link.user
    has_password = user.has_usable_password()
    if settings.SSO_HEADER or not (link.name == tokens.SENT_LINK or not (has_password or user.is_superuser)):
        return redirect("fleet")
    advice = "If you forgot your password, set a new one here." if has_password else "Set a password here."
    messages.info(request, f"Welcome, {user}. That link worked once. {advice}")
    return redirect("account")
