"""Middleware: a short cut for workers and health checks, the security policy and the time zone."""

import zoneinfo
from collections.abc import Callable

from django.http import HttpRequest, HttpResponse
from django.urls import resolve
from django.utils import timezone

# No inline script runs, so markup that slipped into a page could do nothing. Bars set their width inline.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
_ZONE_COOKIE = "gpufleet_time_zone"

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
        # Or a job's page could load an artifact as an image or a script, with its visitor's login.
        response.headers.setdefault("Cross-Origin-Resource-Policy", "same-origin")
        return response

    return middleware


def readers_time_zone(get_response: View) -> View:
    """Show times in the browser's zone, which the pages' script sends once, and a cookie then keeps."""

    def middleware(request: HttpRequest) -> HttpResponse:
        told = request.headers.get("X-Gpufleet-Zone")
        try:
            zone = zoneinfo.ZoneInfo(told or request.COOKIES[_ZONE_COOKIE])
        except (KeyError, ValueError, OSError):
            zone = None
        with timezone.override(zone):
            response = get_response(request)
        if told and zone:
            response.set_cookie(_ZONE_COOKIE, zone.key, max_age=365 * 86400, httponly=True, samesite="Lax")
        return response

    return middleware
