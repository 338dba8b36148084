"""Lists with a cursor. The cursor is a row's id, so pages hold still while rows are added."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.db.models import Model, QuerySet
from ninja import Field, Schema
from pydantic import field_validator

from gpufleet.fields import MAX_ID
from gpufleet.schemas import Error

M = TypeVar("M", bound=Model)
ERRORS = frozenset({400, 401, 403, 404, 409, 410, 411, 413, 416, 422})


def responses(model: Any, status: int = 200) -> dict[Any, Any]:
    """Return the responses that a route declares in the OpenAPI document."""
    return {status: model, ERRORS: Error}


def answers_with(*content_types: str) -> dict[str, Any]:
    """Return the OpenAPI description of a route that sends a file."""
    document, other = {"type": "object"}, {"type": "string", "format": "binary"}
    kinds = {name: document if name.endswith(("json", "yaml")) else other for name in content_types}
    content = {name: {"schema": schema} for name, schema in kinds.items()}
    return {"responses": {200: {"description": "OK", "content": content}}}


class Paging(Schema):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str | None = Field(None, description="The `next` of the previous page.")

    @field_validator("cursor")
    @classmethod
    def _ours(cls, cursor: str | None) -> str | None:
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < len(str(MAX_ID))):
            raise ValueError("is not one that this server gave; pass the `next` of the previous page")
        return cursor or None

    def page(self, rows: QuerySet[M], show: Callable[[M], Any], newest_first: bool = False) -> dict[str, Any]:
        if self.cursor:
            rows = rows.filter(**{"pk__lt" if newest_first else "pk__gt": int(self.cursor)})
        found = list(rows.order_by("-pk" if newest_first else "pk")[: self.limit + 1])
        cursor = str(found[-2].pk) if len(found) > self.limit else None
        return {"items": [show(row) for row in found[: self.limit]], "next": cursor}
