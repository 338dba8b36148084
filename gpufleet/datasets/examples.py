"""The shapes that a row may have, and the example that each stands for."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpufleet.datasets.fields import (
    Fields,
    as_number,
    as_text,
    as_truth,
    decoded,
    plain_key,
    whole_characters,
)
from gpufleet.datasets.lines import Place
from gpufleet.datasets.turns import (
    NO_MEDIA,
    REASONING_KEYS,
    Tool,
    Turn,
    is_chat,
    plain_json,
    read_tools,
    read_turns,
)

_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)
_CHATS = ("messages", "conversations")
# The keys that make each shape. A row has the first shape whose keys it holds.
_SHAPES = (
    *_PAIRS,
    *((key,) for key in _CHATS),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("prompt", "response"),
    ("input", "output"),
    ("text",),
    ("conversation",),
)
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")

ADVICE = 'rename them, or map yours with adapter.columns, such as {question: "my column", answer: "my other"}'
WANTED = (
    "text, messages, conversations, question and answer, prompt and completion, instruction and output, "
    "or chosen and rejected"
)


@dataclass(frozen=True, slots=True)
class Example:
    """Either a chat, whose assistant turns are learned, or a `text` that is learned after its `prompt`."""

    text: str = ""
    prompt: str = ""
    turns: tuple[Turn, ...] = ()
    tools: tuple[Tool, ...] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    rejected: "Example | None" = None
    """The other side of a preference pair, if this is its chosen side."""
    excluded: str = ""
    """Why the row itself says that it must not be learned."""
    unused_keys: tuple[str, ...] = field(default=(), compare=False)
    place: Place = field(default=Place(0), compare=False)

    @property
    def chars(self) -> int:
        own = len(self.prompt) + len(self.text) + sum(len(turn["content"]) for turn in self.turns)
        return own + (self.rejected.chars if self.rejected else 0)

    def misfit(self, method: str) -> str:
        """Say why `method` can't train on this kind of row. Empty if it can."""
        if method == "dpo":
            return "" if self.rejected else "has no chosen and rejected answer; add them, or set method: sft"
        return "is a preference pair; to train on pairs, set method: dpo" if self.rejected else ""


class Shapes:
    def __init__(self, columns: Mapping[str, str]) -> None:
        """Take the file's own name for each of our keys. If any is given, no other column is read."""
        self._columns = {ours: plain_key(theirs) for ours, theirs in columns.items()}

    def fit(self, keys: Collection[object]) -> bool:
        plain = set(map(plain_key, keys))
        return set(self._columns.values()) <= plain if self._columns else shape_of(plain) is not None

    def missing(self, keys: Collection[object]) -> str:
        found = f"{[str(key) for key in keys]!r:.120}"
        if self._columns:
            named = ", ".join(self._columns.values())
            return f"needs the columns {named}, but has {found}; check adapter.columns"
        return f"needs {WANTED}, but has {found}; {ADVICE}"

    def example(self, given: object, place: Place) -> Example:
        """Read one row, or raise `ValueError`. A reader passes one for a row that it could not read."""
        if isinstance(given, ValueError):
            raise given
        if isinstance(given, str):
            return Example(whole_characters(given), place=place)
        if not isinstance(given, dict):
            raise ValueError('is not an object; write it as {"text": "..."}')
        if not self.fit(given):
            raise ValueError(self.missing(given))
        row, unused = Fields(given), set[str]()
        if self._columns:
            given = {ours: row.peek(theirs) for ours, theirs in self._columns.items()}
            unused, row = set(row.unread()) - set(self._columns.values()), Fields(given)
        # A table has every column in every row, so those that are filled in come first.
        keys = list(map(plain_key, given))
        shape = shape_of([key for key in keys if row.has(key)]) or shape_of(keys)
        assert shape
        example = _RowReader(row, unused).read(shape)
        return replace(example, unused_keys=tuple(sorted(unused.union(row.unread()))), place=place)


def shape_of(keys: Collection[str]) -> tuple[str, ...] | None:
    return next((shape for shape in _SHAPES if all(key in keys for key in shape)), None)


class _RowReader:
    def __init__(self, row: Fields, unused: set[str]) -> None:
        self._row, self._unused = row, unused

    def read(self, shape: tuple[str, ...]) -> Example:
        if media := next((key for key in _MEDIA if self._row.has(key) and self._row.peek(key) != "[]"), None):
            raise ValueError(f"has {media}; {NO_MEDIA}, or name the columns to read with adapter.columns")
        example = self._pair(*shape) if shape in _PAIRS else self._single(shape)
        return replace(example, excluded=why) if (why := self._why_excluded(shape)) else example

    def _why_excluded(self, shape: tuple[str, ...]) -> str:
        """Say why a row's label or weight excludes it. A label of 0 does so only in KTO's shapes."""
        row, numbers_count = self._row, shape[0] in (*_CHATS, "prompt")
        for key in ("label", "kto_tag"):
            if as_truth(value := row.peek(key)) is not None or (numbers_count and as_number(value) in (0, 1)):
                row.take(key)
                if not as_number(value):
                    return f"has {key} false"
        if as_number(row.peek("weight")) in (0, 1) and not as_number(row.take("weight")):
            return "has weight 0"
        return ""

    def _single(self, shape: tuple[str, ...]) -> Example:
        row = self._row
        if shape == ("text",):
            return Example(row.text("text"))
        if len(shape) == 1:
            return self._chat(self._turns(shape[0]))
        asked, answered = shape
        has_turns = is_chat(row.peek(asked))
        if shape == ("prompt", "completion") and not (has_turns or is_chat(row.peek(answered))):
            return Example(row.text("completion"), row.text("prompt"))
        question = self._question(asked)
        return self._chat((_only_read(question) if has_turns else question) + self._answer(answered))

    def _pair(self, *sides: str) -> Example:
        """Read a preference pair. With no prompt, take what both sides open with as the prompt."""
        row = self._row
        asked = next(
            (key for key in ("prompt", *_CHATS, "instruction", "question", "input") if row.has(key)), ""
        )
        if asked in ("", "prompt") and not any(is_chat(row.peek(key)) for key in (asked, *sides)):
            texts = [row.text(side) for side in sides]
            prompt = row.text("prompt") if asked else _shared_opening(*texts)
            chosen, rejected = (Example(text if asked else text[len(prompt) :], prompt) for text in texts)
            return replace(chosen, rejected=rejected)
        chats = [self._answer(side) for side in sides]
        if all(chat[0]["role"] == "assistant" for chat in chats):
            if not asked:
                raise ValueError(f"has {sides[0]} and {sides[1]} but no prompt; add it")
            prompt_turns = self._question(asked)
            chats, shared = [prompt_turns + chat for chat in chats], len(prompt_turns)
        else:
            differs = (at for at, (one, other) in enumerate(zip(*chats, strict=False)) if one != other)
            shared = next(differs, min(map(len, chats)) - 1)
        if any(chat[shared]["role"] != "assistant" for chat in chats):
            raise ValueError(f"{sides[0]} and {sides[1]} differ before their answers; give both one prompt")
        chosen, rejected = (self._chat(_only_read(chat[:shared]) + chat[shared:]) for chat in chats)
        history = len(chosen.turns) - len(chats[0])
        chosen, rejected = (
            replace(one, turns=(*_only_read(one.turns[:history]), *one.turns[history:]))
            for one in (chosen, rejected)
        )
        return replace(chosen, rejected=rejected)

    def _turns(self, key: str) -> list[Turn]:
        value = self._row.take(key)
        if isinstance(value, dict) and "messages" in value:  # OpenAI's pairs have a whole request here.
            self._unused.update(f"{key}.{other}" for other in value.keys() - {"messages", "tools"})
            value = value["messages"]
        return read_turns(value, key, self._unused)

    def _question(self, key: str) -> list[Turn]:
        if key in _CHATS or is_chat(self._row.peek(key)):
            return self._turns(key)
        more = [self._row.optional_text(name) for name in ("input", "context") if name != key]
        return [{"role": "user", "content": "\n\n".join(filter(None, [self._row.text(key), *more]))}]

    def _answer(self, key: str) -> list[Turn]:
        if self._row.has(key) and is_chat(value := self._row.peek(key)) and not _is_data(value):
            return self._turns(key)
        turn = {"role": "assistant", "content": self._row.text(key)}
        is_of_one_answer = not any(key in pair for pair in _PAIRS)
        has_reasoning = any(isinstance(self._row.peek(name), str) for name in REASONING_KEYS)
        reasoning = self._row.optional_text(*REASONING_KEYS) if is_of_one_answer and has_reasoning else ""
        return [turn | {"reasoning_content": reasoning} if reasoning.strip() else turn]

    def _chat(self, turns: list[Turn]) -> Example:
        row = self._row
        system = row.optional_text("system", "system_prompt")
        opening = [{"role": "system", "content": system}] if system else []
        if turns[0]["role"] == "system":
            opening, turns = [*(one for one in opening if one != turns[0]), turns[0]], turns[1:]
        request = row.peek("input")
        tools = row.take("tools", "functions") or (isinstance(request, dict) and request.get("tools"))
        options = decoded(row.take("chat_template_kwargs") or {})
        if not isinstance(options, dict):
            raise ValueError('chat_template_kwargs must be an object; write it as {"enable_thinking": false}')
        return Example(
            turns=(*opening, *self._history(), *turns),
            tools=read_tools(tools),
            template_options=plain_json(options) if options else {},
        )

    def _history(self) -> list[Turn]:
        """Read Alpaca's earlier rounds, each a question and its answer."""
        rounds = decoded(self._row.take("history")) or []
        if isinstance(rounds, list) and all(isinstance(one, list) and len(one) == 2 for one in rounds):
            return [
                {"role": role, "content": as_text(text, "history")}
                for one in rounds
                for role, text in zip(("user", "assistant"), one, strict=True)
            ]
        if not is_chat(rounds):
            raise ValueError('history must be a list of rounds; write it as [["question", "answer"]]')
        return read_turns(rounds, "history", self._unused)


def _is_data(value: Any) -> bool:
    """Tell an answer that was left as a JSON object or list from one that is written as turns."""
    first = value[0] if isinstance(value, list) else value
    keys = set(map(plain_key, first)) if isinstance(first, dict) else set()
    return not isinstance(value, str) and not keys & {"role", "from"}


def _only_read(turns: Collection[Turn]) -> list[Turn]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _shared_opening(one: str, other: str) -> str:
    """Return what two texts open with, less a last space, which belongs to the word after it."""
    return os.path.commonprefix([one, other]).removesuffix(" ")  # noqa: RUF071 (no paths)
