"""Letting a PUT ask to make something, and not to replace it."""

from django.http import HttpRequest

from fleet.core.errors import AlreadyThere


def check_is_wanted(request: HttpRequest, exists: bool, what: str) -> None:
    """Raise `AlreadyThere` if the thing exists, and the request has `If-None-Match: *`."""
    if exists and request.headers.get("If-None-Match") == "*":
        raise AlreadyThere(f"There is already {what}.")
