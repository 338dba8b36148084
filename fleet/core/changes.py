"""Describing old and new values in words, for the audit trail."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime

_MOST_CHARS = 200


def in_words(value: object) -> str:
    """Describe a value: empty as none, a flag as yes or no, and a mapping as KEY=value."""
    match value:
        case bool():
            return "yes" if value else "no"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        case Mapping():
            text = ", ".join(f"{key}={one}" for key, one in value.items())
        case str() | None:
            text = value or ""
        case Collection():
            text = ", ".join(map(str, value))
        case _:
            text = str(value)
    return (text if len(text) <= _MOST_CHARS else f"{text[:_MOST_CHARS]}...") or "none"


def between(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Describe the values of `new` that differ in `old`, as "slots from 4 to 8; ...". Empty if none do."""
    return "; ".join(
        f"{name} from {in_words(old.get(name))} to {in_words(value)}"
        for name, value in new.items()
        if value != old.get(name) and not in_words(value) == in_words(old.get(name)) == "none"
    )


def listed(values: Mapping[str, object]) -> str:
    """Describe the values of something new, as "role member; most cards 2". Empty ones are left out."""
    return "; ".join(f"{name} {in_words(one)}" for name, one in values.items() if in_words(one) != "none")
