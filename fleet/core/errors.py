"""The errors that the API answers with a status of their own, and lookups that raise them."""

from typing import Any, TypeVar

from django.db.models import Model, QuerySet
from django.http import Http404

from gpufleet.errors import InvalidInput, UserError

M = TypeVar("M", bound=Model)


class Refusal(UserError):
    """A well-formed request that can't be met. The API answers with `status`."""

    status = 409


class Unauthorized(Refusal):
    status = 401


class Forbidden(Refusal):
    status = 403


class NotAllowed(InvalidInput):
    """A field asks for more than its sender may have. The API answers with 403."""


class Gone(Refusal):
    status = 410


class LengthRequired(Refusal):
    status = 411


class AlreadyThere(Refusal):
    status = 412


class TooLarge(Refusal):
    status = 413


class OutOfRange(Refusal):
    status = 416


def find(rows: QuerySet[M], missing: str, **lookup: Any) -> M:
    """Return the row that matches, or raise a 404 that says `missing`."""
    storable = not any(isinstance(value, str) and "\0" in value for value in lookup.values())
    row = rows.filter(**lookup).first() if storable else None
    if row is None:
        raise Http404(missing)
    return row


def check_names(names: list[str], rows: QuerySet[Any], field: str, what: str, how_to_add: str) -> None:
    """Raise `InvalidInput` for a name that none of the rows has."""
    known = list(rows.values_list("name", flat=True)) if names else []
    if unknown := next((name for name in names if name not in known), None):
        there = f"there are: {', '.join(known[:20])}" if known else f"an admin adds one with `{how_to_add}`"
        raise InvalidInput((field, f"there is no {what} {unknown}; {there}"))
