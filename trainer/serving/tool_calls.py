"""Finds the tool calls in an answer, and keeps their text out of its content."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from gpufleet.datasets.fields import decoded
from gpufleet.datasets.turns import Tool

from .text import Cutter

MARKERS = OPEN, CLOSE, LIST = "<tool_call>", "</tool_call>", "[TOOL_CALLS]"
_TAGGED = re.compile(f"{OPEN}(.*?)(?:{CLOSE}|\\Z)", re.DOTALL)

Call = dict[str, Any]


class CallReader:
    """Reads JSON in <tool_call> tags, after [TOOL_CALLS] or alone, and what a tokenizer's own parser can."""

    def __init__(self, tokenizer: Any, tools: Sequence[Tool]) -> None:
        self._tokenizer, self._tools = tokenizer, list(tools)
        self._has_parser = bool(getattr(tokenizer, "response_template", None))
        self._cutter = Cutter([OPEN, LIST])
        self._opening, self._streams = "", False

    def add(self, piece: str) -> str:
        """Return the part of the text so far that can't belong to a call."""
        if not self._streams:
            self._opening += piece
            if self._has_parser or self._opening.lstrip()[:1] in ("", "{"):
                return ""
            piece, self._opening, self._streams = self._opening, "", True
        return self._cutter.add(piece)

    def finish(self, prompt: list[int], tokens: list[int]) -> tuple[str, list[Call]]:
        """Return the rest of the content, and the calls. What is not a valid call stays content."""
        held = self._opening + self._cutter.held
        if self._has_parser:
            try:
                parsed = self._tokenizer.parse_response(tokens, prefix=prompt, tools=self._tools)
            except Exception:  # A model may write anything, and the parser has no error of its own.
                parsed = {}
            if calls := self._calls(parsed.get("tool_calls")):
                return str(parsed.get("content") or ""), calls
        if calls := self._calls([decoded(inner) for inner in _TAGGED.findall(held)]):
            return _TAGGED.sub("", held).strip(), calls
        if calls := self._calls(decoded(held.strip().removeprefix(LIST))):
            names = [tool["function"]["name"] for tool in self._tools]
            # With no marker, JSON that names no tool is an ordinary answer.
            if LIST in held or all(call["function"]["name"] in names for call in calls):
                return "", calls
        return held, []

    @staticmethod
    def _calls(found: Any) -> list[Call]:
        """Return the calls in OpenAI's form, or none unless all are valid."""
        calls = []
        for given in found if isinstance(found, list) else [found]:
            call = given.get("function", given) if isinstance(given, dict) else None
            if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
                return []
            arguments = decoded(call.get("arguments", call.get("parameters", {})))
            if not isinstance(arguments, dict):
                return []
            function = {"name": call["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
            calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
        return calls
