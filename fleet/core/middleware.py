"""Middleware: a short cut for workers and health checks, the security policy and the time zone."""

import zoneinfo
from collections.abc import Callable

from django.http import HttpRequest, HttpResponse
from django.urls import resolve
from django.utils import timezone

# No inline script runs, so markup that slipped into a page could do nothing. Bars set their width inline.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"

View = Callable[[HttpRequest], HttpResponse]


def machines_skip_the_rest(get_response: View) -> View:
    """Take workers and health checks straight to their view. They have no session, page or host name."""

    def middleware(request: HttpRequest) -> HttpResponse:
        path = request.path_info
        if not (path.startswith("/api/v1/worker/") or path in ("/healthz", "/readyz")):
            return get_response(request)
        match = resolve(path)
        response: HttpResponse = match.func(request, *match.args, **match.kwargs)
        return response

    return middleware


def content_security_policy(get_response: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        return response

    return middleware


def readers_time_zone(get_response: View) -> View:
    """Show times in the browser's zone, which the pages' script leaves in a cookie."""

    def middleware(request: HttpRequest) -> HttpResponse:
        try:
            zone = zoneinfo.ZoneInfo(request.COOKIES["gpufleet_zone"])
        except (KeyError, ValueError, OSError):
            zone = None
        with timezone.override(zone):
            return get_response(request)

    return middleware
