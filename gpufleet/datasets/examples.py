"""The shapes that a row may have, and the example that each stands for."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gpufleet import textfiles

Turn = dict[str, Any]

# The keys that make each shape. A row has the first shape whose keys it holds.
_SHAPES = (
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("prompt", "response"),
    ("input", "output"),
    ("text",),
)
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_PASSED_TO_THE_TEMPLATE = ("tool_calls", "tool_call_id", "name")
ADVICE = 'rename them, or map yours with adapter.columns, such as {question: "my column", answer: "my other"}'
WANTED = (
    "text, messages, conversations, question and answer, prompt and completion, or instruction and output"
)

_plain_key = lru_cache(maxsize=1024)(textfiles.plain_key)


@dataclass(frozen=True, slots=True)
class Example:
    """Either a chat, whose assistant turns are learned, or a `text` that is learned after its `prompt`."""

    text: str = ""
    prompt: str = ""
    turns: tuple[Turn, ...] = ()


class Shapes:
    def __init__(self, columns: Mapping[str, str]) -> None:
        """`columns` gives the file's own name for each of our keys. With it, no other column is read."""
        self._columns = {ours: _plain_key(theirs) for ours, theirs in columns.items()}

    def fit(self, keys: Collection[object]) -> bool:
        plain = set(map(_plain_key, keys))
        return set(self._columns.values()) <= plain if self._columns else shape_of(plain) is not None

    def missing(self, keys: Collection[object]) -> str:
        found = f"{[str(key) for key in keys]!r:.120}"
        if self._columns:
            named = ", ".join(self._columns.values())
            return f"needs the columns {named}, but has {found}; check adapter.columns"
        return f"needs {WANTED}, but has {found}; {ADVICE}"

    def example(self, given: object) -> Example:
        """Raises `ValueError`. A reader passes one in place of a row that it could not read."""
        if isinstance(given, ValueError):
            raise given
        if isinstance(given, str):
            return Example(_clean(given))
        if not isinstance(given, dict):
            raise ValueError('is not an object; write it as {"text": "..."}')
        if not self.fit(given):
            raise ValueError(self.missing(given))
        row = {_plain_key(key): value for key, value in given.items()}
        if self._columns:
            row = {ours: row[theirs] for ours, theirs in self._columns.items()}
        return _example(row)


def shape_of(keys: Collection[str]) -> tuple[str, ...] | None:
    return next((shape for shape in _SHAPES if all(key in keys for key in shape)), None)


def _example(row: dict[str, Any]) -> Example:
    shape = shape_of(row)
    assert shape
    if shape == ("text",):
        return Example(_text(row, "text"))
    if shape == ("prompt", "completion") and not isinstance(row["prompt"], list):
        return Example(_text(row, "completion"), _text(row, "prompt"))
    system = _optional(row, "system")
    turns = [{"role": "system", "content": system}] if system else []
    if len(shape) == 1 or shape == ("prompt", "completion"):
        return Example(turns=(*turns, *(turn for key in shape for turn in _turns(row, key))))
    asked = [_text(row, shape[0])]
    if shape[0] == "instruction":
        asked += [_optional(row, "input") or _optional(row, "context")]
    turns.append({"role": "user", "content": "\n\n".join(filter(None, asked))})
    return Example(turns=(*turns, {"role": "assistant", "content": _text(row, shape[1])}))


def _turns(row: dict[str, Any], key: str) -> list[Turn]:
    listed = row[key]
    if isinstance(listed, str):  # A table's cell holds the list as JSON.
        try:
            listed = json.loads(listed)
        except (ValueError, RecursionError):
            listed = None
    if not (isinstance(listed, list) and listed and all(isinstance(turn, dict) for turn in listed)):
        raise ValueError(f'{key} must be a list of turns, such as [{{"role": "user", "content": "..."}}]')
    return [_turn({_plain_key(name): value for name, value in turn.items()}, key) for turn in listed]


def _turn(turn: dict[str, Any], key: str) -> Turn:
    speaker = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise ValueError(f"{key} has the role {speaker!r:.40}; use system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"{key} has a part that is not text; only text can be trained on")
        content = "".join(part["text"] for part in content)
    extras = {name: turn[name] for name in _PASSED_TO_THE_TEMPLATE if turn.get(name)}
    content = "" if content is None and "tool_calls" in extras else content
    return {"role": role, "content": _text({"content": content}, "content"), **extras}


def _optional(row: dict[str, Any], key: str) -> str:
    return "" if row.get(key) is None else _text(row, key)


def _text(row: dict[str, Any], key: str) -> str:
    value = row[key]
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        shown = json.dumps(value, default=str)
        raise ValueError(f"{key} must be text, not {shown:.40}; fill it in or remove the row")
    return _clean(str(value))


def _clean(text: str) -> str:
    """Half an emoji, left by a cut in the wrong place, would crash the tokenizer."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
