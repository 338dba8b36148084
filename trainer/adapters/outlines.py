"""A chat's outline: the same turns with a unique marker for each text, which shows what a template drops."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from gpufleet.datasets.turns import Turn

from .template import Chat

CALLS, ARGUMENTS, REASONING, NAMES = "tool calls", "the arguments of tool calls", "reasoning", "names"
_MARKER = re.compile(r"zq\d+qz")
_TEXTS = {
    "system": "a system turn",
    "user": "a user turn",
    "assistant": "an answer's text",
    "tool": "tool results",
}


@dataclass(frozen=True)
class Piece:
    marker: str
    what: str
    is_learned: bool


def shape_of(chat: Chat) -> Hashable:
    """Return a key that is equal for chats with the same outline."""
    turns = tuple(
        (
            turn["role"],
            bool(turn["content"].strip()),
            *(key in turn for key in ("reasoning_content", "name", "tool_call_id")),
            *(
                (bool(one["function"]["arguments"]), len(one.get("id", "")))
                for one in turn.get("tool_calls", ())
            ),
        )
        for turn in chat.turns
    )
    return turns, len(chat.tools), repr(chat.options)


class Outline:
    """The outline of a chat whose last turn is the one to learn."""

    def __init__(self, chat: Chat) -> None:
        self._pieces: list[Piece] = []
        tools = [self._tool() for _ in chat.tools]
        turns = [self._turn(turn, at == len(chat.turns)) for at, turn in enumerate(chat.turns, start=1)]
        self.chat = Chat(turns, tools, chat.options)

    def missing(self, prompt: str, completion: str) -> list[str]:
        """Name each kind of piece that is not where it belongs: the answer's in the completion alone."""
        read, written = set(_MARKER.findall(prompt)), set(_MARKER.findall(completion))
        lost = [
            piece.what
            for piece in self._pieces
            if piece.marker not in (written - read if piece.is_learned else read - written)
            # At inference, too, the template decides whether past reasoning is read again.
            and (piece.is_learned or piece.what != REASONING)
        ]
        # Arguments in the wrong dialect come out as a Python dict, or as JSON inside a JSON string.
        garbled = [
            ARGUMENTS
            for piece in self._pieces
            if piece.what == ARGUMENTS and re.search(rf"""(\{{'|\\"){piece.marker}""", prompt + completion)
        ]
        kinds = dict.fromkeys(lost + garbled)
        return [what for what in kinds if what != ARGUMENTS or CALLS not in kinds]

    @staticmethod
    def end_of_pieces(completion: str) -> int:
        return max((found.end() for found in _MARKER.finditer(completion)), default=0)

    def _mark(self, what: str, is_learned: bool = False) -> str:
        self._pieces.append(Piece(f"zq{len(self._pieces)}qz", what, is_learned))
        return self._pieces[-1].marker

    def _tool(self) -> dict[str, Any]:
        name, description, parameter = (self._mark("tools") for _ in range(3))
        properties = {parameter: {"type": "string", "description": "Any text."}}
        parameters = {"type": "object", "properties": properties, "required": [parameter]}
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _turn(self, turn: Turn, is_learned: bool) -> Turn:
        role = turn["role"]
        what = "text beside a tool call" if "tool_calls" in turn else _TEXTS[role]
        marked: Turn = {
            "role": role,
            "content": self._mark(what, is_learned) if turn["content"].strip() else "",
        }
        if "reasoning_content" in turn:
            marked["reasoning_content"] = self._mark(REASONING, is_learned)
        if "name" in turn and role != "tool":
            marked["name"] = self._mark(NAMES)
        if "tool_calls" in turn:
            marked["tool_calls"] = [self._call(call, is_learned) for call in turn["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], is_learned: bool) -> dict[str, Any]:
        function: dict[str, Any] = {"name": self._mark(CALLS, is_learned), "arguments": {}}
        if call["function"]["arguments"]:
            function["arguments"] = {self._mark(ARGUMENTS, is_learned): self._mark(ARGUMENTS, is_learned)}
        same_length_id = {"id": str(len(self._pieces)).zfill(len(call["id"]))} if "id" in call else {}
        return {"type": "function", "function": function, **same_length_id}
