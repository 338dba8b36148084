"""Errors whose text is meant for the person who caused them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any


class UserError(Exception):
    """Names a cause and a remedy, and is shown without a traceback."""


class InvalidInput(UserError):
    """One or more problems, each tied to a field, a row or a line."""

    def __init__(self, *problems: tuple[str, str]) -> None:
        self.problems = problems
        super().__init__("\n".join(f"{where}: {what}" if where else what for where, what in problems))

    @classmethod
    def from_pydantic(cls, errors: Iterable[Mapping[str, Any]], within: str = "") -> "InvalidInput":
        problems: list[tuple[str, str]] = []
        for error in errors:
            path = [within, *map(str, error["loc"])]
            cause = error.get("ctx", {}).get("error")
            found = cause.problems if isinstance(cause, InvalidInput) else [("", _plain_words(error))]
            problems += [(".".join(filter(None, [*path, where])), what) for where, what in found]
        return cls(*problems)


class InvalidField(InvalidInput, ValueError):
    """Raised inside a validator of a whole model, to name the field at fault."""


# In place of pydantic's messages that speak of its parsers.
_WANTED = {
    **dict.fromkeys(("int_parsing", "int_from_float", "int_type"), "must be a whole number"),
    "int_parsing_size": "must be a smaller number",
    **dict.fromkeys(("float_parsing", "float_type", "finite_number"), "must be a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "must be true or false"),
    **dict.fromkeys(
        ("datetime_parsing", "datetime_from_date_parsing", "datetime_type"),
        "must be a date and time, such as 2030-01-31T18:00+01:00",
    ),
    **dict.fromkeys(("date_parsing", "date_from_datetime_parsing"), "must be a date, such as 2030-01-31"),
    "string_type": "must be text",
    "list_type": "must be a list",
    "string_pattern_mismatch": "must be written as the docs show it",
}


def _plain_words(error: Mapping[str, Any]) -> str:
    if error["type"] == "missing":
        return "is required; add it"
    if error["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "must be a mapping of keys to values"
    message: str = error["msg"]
    if error["type"] == "value_error":
        return message.removeprefix("Value error, ")
    given = error.get("input")
    message = _WANTED.get(error["type"]) or re.sub(r"^\w+ should", "must", message)
    message = message.replace(" after validation", "")
    return f"{message}, not {given!r:.60}" if isinstance(given, str | int | float) else message
