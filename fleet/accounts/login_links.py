"""Logging in by a one-time link, which a chat's preview or a mail scanner must not spend.

A browser gets a page whose script posts the link back, and only that spends it. A program has no script,
so its GET logs it in. That is allowed once, and leaves the link to a browser, as the program may be a
previewer that we don't know.
"""

import re
import time
from datetime import timedelta

from django.conf import settings
from django.contrib.auth import login
from django.http import HttpRequest
from django.utils import timezone

from fleet.accounts import users
from fleet.accounts.models import Token

SETS_PASSWORD_FOR = timedelta(hours=1)
_LINK, _OPENED_AT = "login_link", "login_link_opened_at"
_BROWSER_OR_PREVIEWER = re.compile(
    "mozilla|bot|crawl|spider|preview|scan|unfurl|embed|externalhit|whatsapp|slack|synapse|office|outlook",
    re.IGNORECASE,
)


def is_from_program(request: HttpRequest) -> bool:
    headers = request.headers
    is_other = "html" in headers.get("Accept", "") or _BROWSER_OR_PREVIEWER.search(
        headers.get("User-Agent", "")
    )
    return request.method == "GET" and not is_other


def log_in_program(request: HttpRequest, link: Token) -> bool:
    """Log in, unless a program has used the link before."""
    if is_first := Token.objects.filter(pk=link.pk, last_used_at=None).update(last_used_at=timezone.now()):
        _log_in(request, link)
    return bool(is_first)


def log_in_browser(request: HttpRequest, link: Token) -> bool:
    """Spend the link and log in, unless it has just been spent. A program that used it is logged out."""
    if is_first := Token.objects.filter(pk=link.pk).delete()[0]:
        if link.last_used_at:
            users.end_sessions(_LINK, link.digest)
        _log_in(request, link)
    return bool(is_first)


def _log_in(request: HttpRequest, link: Token) -> None:
    request.session.flush()
    login(request, link.user, settings.LOGIN_BACKEND)
    request.session.update({_LINK: link.digest, _OPENED_AT: time.time()})


def was_just_opened(request: HttpRequest) -> bool:
    """Tell whether this login came by a link so lately that it may set a password without the old one."""
    return bool(time.time() < request.session.get(_OPENED_AT, 0) + SETS_PASSWORD_FOR.total_seconds())


def password_was_set(request: HttpRequest) -> None:
    """Ask for the old password from now on, and withdraw the person's links."""
    request.session.pop(_OPENED_AT, None)
    Token.objects.filter(user=request.user.pk, kind=Token.Kind.LOGIN_LINK).delete()
