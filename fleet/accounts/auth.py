"""Authenticating requests, and checking the caller's role."""

import re
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from ninja.security import HttpBearer

from fleet.accounts import tokens
from fleet.accounts.models import Token, User
from gpufleet.connection import API

VIEWERS_LOOK = "A viewer can look, and change nothing. Ask an admin to make you a member."
_READS = re.compile(r"GET .*|POST /jobs/(preview|from-sbatch)", re.DOTALL)
_WITHIN_A_PROJECT = re.compile(
    r"\w+ /(jobs|sweeps|uploads|adapters|model-servers|openai)(/.*)?|GET /(me|datasets|nodes(/[^/]*)?)",
    re.DOTALL,
)


def own_login(header: Callable[[str], str]) -> str:
    """Return the key in a request's login cookie, unless a job's page may be behind the request.

    Jobs' pages are on other ports of this host, and a browser sends a cookie to every port. Such a page may
    link here, but not fetch from here, nor plant a second cookie.
    """
    pairs = (part.partition("=") for part in header("cookie").split(";"))
    found = [value.strip() for name, _, value in pairs if name.strip() == settings.SESSION_COOKIE_NAME]
    is_fetched = header("sec-fetch-site") == "same-site" and header("sec-fetch-dest") != "document"
    return found[0] if len(found) == 1 and not is_fetched else ""


def only_our_own_login(view: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Drop a login cookie that `own_login` does not accept. This is a middleware."""

    def middleware(request: HttpRequest) -> HttpResponse:
        if not own_login(lambda name: request.headers.get(name, "")):
            request.COOKIES.pop(settings.SESSION_COOKIE_NAME, None)
        return view(request)

    return middleware


class PersonAuth(HttpBearer):
    """Accepts a bearer token or, for the pages' own requests, the login cookie."""

    def __call__(self, request: HttpRequest) -> Any:
        if "Authorization" in request.headers:
            return super().__call__(request)
        # Another site can make a browser send the cookie, but not this header.
        ours = request.method == "GET" or request.headers.get("X-Requested-With") == "gpufleet"
        return request.user if ours and request.user.is_authenticated else None

    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        if (row := tokens.api_token(token)) is None:
            return None
        _check_limits(row, f"{request.method} {request.path.removeprefix(API)}")
        request.user = row.user
        request.user.only_project = row.project
        return row.user


def _check_limits(token: Token, route: str) -> None:
    """Refuse a route that a limited token may not use. Which jobs it reaches is checked with each job."""
    if token.read_only and not _READS.fullmatch(route):
        raise PermissionDenied("This token can only read. Use one without that limit.")
    if token.project and not _WITHIN_A_PROJECT.fullmatch(route):
        raise PermissionDenied(f"This token reaches only the jobs of project {token.project}. Use another.")


def person(request: HttpRequest) -> User:
    """Return the authenticated user."""
    assert isinstance(request.user, User)
    return request.user


def member(request: HttpRequest) -> User:
    """Return the user, or raise `PermissionDenied` for a viewer."""
    if person(request).read_only:
        raise PermissionDenied(VIEWERS_LOOK)
    return person(request)


def admin(request: HttpRequest) -> User:
    """Return the user, or raise `PermissionDenied` unless they are an admin."""
    if not person(request).is_superuser:
        raise PermissionDenied("Only an admin may do this. Ask one, or use an admin's token.")
    return person(request)


class LoginRequired(LoginRequiredMiddleware):
    """Requires a login for every page that does not opt out. The API checks its own tokens."""

    def process_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return None if request.path.startswith("/api/") else super().process_view(request, *args, **kwargs)
