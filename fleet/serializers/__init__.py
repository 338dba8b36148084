"""Turning rows into the objects that the API and the pages show."""

from typing import Any, TypeVar

from pydantic import BaseModel

S = TypeVar("S", bound=BaseModel)


def from_row(schema: type[S], row: object, /, **fields: Any) -> S:
    """Build the schema from `fields`, and copy each of its other fields that the row has.

    Pass in `fields` whatever not every viewer may see.
    """
    names = [name for name in schema.model_fields if name not in fields and hasattr(row, name)]
    return schema(**fields, **{name: getattr(row, name) for name in names})
