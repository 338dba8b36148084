"""Reading the values of a row or a turn, and noting which of its keys were never read."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gpufleet import textfiles

plain_key = lru_cache(maxsize=1024)(textfiles.plain_key)
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False}


class Fields:
    """A JSON object whose keys match in any case. Its methods raise `ValueError` for a bad value."""

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self._values = {plain_key(key): value for key, value in given.items()}
        self._read: set[str] = set()
        if len(self._values) < len(given):
            keys = list(map(plain_key, given))
            twice = next(key for key in keys if keys.count(key) > 1)
            raise ValueError(f"has the key {twice:.60} twice, spelled in two ways; keep one")

    def peek(self, key: str) -> Any:
        """Return a value without counting it as read."""
        return self._values.get(key)

    def has(self, key: str) -> bool:
        return self._values.get(key) not in (None, "", [], {})

    def take(self, *keys: str) -> Any:
        """Return the value of the first of `keys` that has one, or None. Copies of it count as read too."""
        value = next((self._values[key] for key in keys if self.has(key)), None)
        self._read.update(key for key in keys if self._values.get(key) == value)
        return value

    def text(self, key: str) -> str:
        self._read.add(key)
        return as_text(self._values.get(key), key)

    def optional_text(self, *keys: str) -> str:
        value = self.take(*keys)
        return "" if value is None else as_text(value, keys[0])

    def unread(self) -> list[str]:
        return [key for key in self._values if key and key not in self._read and self.has(key)]


def as_text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        shown = json.dumps(value, default=str)
        raise ValueError(f"{key} must be text, not {shown:.40}; fill it in or remove the row")
    return whole_characters(str(value))


def whole_characters(text: str) -> str:
    """Replace half an emoji, left by a cut in the wrong place, which would crash the tokenizer."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def as_truth(value: object) -> bool | None:
    """Read true or false, also as a table's cell spells it. Return None for anything else."""
    return value if isinstance(value, bool) else _TRUTHS.get(str(value).strip().lower())


def as_number(value: Any) -> float | None:
    """Read a number or a truth value, also from a table's cell. Return None for anything else."""
    try:
        return float(value if (truth := as_truth(value)) is None else truth)
    except (TypeError, ValueError, OverflowError):
        return None


def decoded(value: Any) -> Any:
    """Parse a string that holds JSON, as a table's cell does. Return anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
