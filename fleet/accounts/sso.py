"""Single sign-on: a proxy in front of the server names the person in a header.

The proxy proves itself with a shared secret. Its address would not do, as jobs can run on the same host.
"""

import contextlib
from collections.abc import Callable

from django.conf import settings
from django.contrib.auth import login, logout
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from pydantic import ValidationError

from fleet.accounts import users
from fleet.accounts.models import User

SECRET_HEADER = "X-Gpufleet-Proxy-Secret"

View = Callable[[HttpRequest], HttpResponse]


def sign_in_by_header(view: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        name = _name_from_proxy(request)
        # A script with a token keeps no cookie, and would leave a new login behind at each request.
        if name and not request.path.startswith("/api/") and request.user.get_username().lower() != name:
            logout(request)
            login(request, _person(name), settings.LOGIN_BACKEND)
        return view(request)

    return middleware


def _name_from_proxy(request: HttpRequest) -> str:
    """Return the user name in the header, or an empty string if the proxy's secret is wrong."""
    secret = request.headers.get(SECRET_HEADER, "")
    if settings.SSO_HEADER and constant_time_compare(secret, settings.SSO_SECRET):
        return request.headers.get(settings.SSO_HEADER, "").strip().lower()
    return ""


def _person(name: str) -> User:
    """Return the active user with this name, adding them if they are new."""
    user = User.objects.filter(username__iexact=name).first()
    if user is None:
        try:
            new = users.NewPerson(username=name)
        except ValidationError:
            raise PermissionDenied(
                f"The proxy calls you {name!r:.80}, which is no valid user name."
            ) from None
        with contextlib.suppress(ValidationError):
            new = users.NewPerson(username=name, email=name)
        user = users.add(None, new)
    if not user.is_active:
        raise PermissionDenied("Your account here is switched off. Ask an admin.")
    return user
