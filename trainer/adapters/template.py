"""Renders a chat through a model's chat template, in the dialect that the template takes."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from gpufleet import textfiles
from gpufleet.datasets.turns import Tool, Turn
from gpufleet.errors import UserError
from gpufleet.units import MIB

from ..errors import TrainingError

# Templates name their switch for reasoning in one of these two ways.
THINKING = {"enable_thinking": True, "thinking": True}
REMEDY = "set adapter.chat_template to a template that takes such chats"

_LINE_BY_LINE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
)


class Unfit(Exception):
    """A row can't be trained on as it is meant. The message continues "The row ..."."""


@dataclass(frozen=True)
class Chat:
    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Dialect:
    """The ways in which templates differ in how they want one chat to be written."""

    joins_turns: bool = False
    """Whether the template takes only user and assistant turns, by turns, and the user's first."""
    json_arguments: bool = False
    omits_empty_content: bool = False
    nine_digit_ids: bool = False

    def written(self, chat: Chat) -> Chat:
        turns = _joined(chat.turns) if self.joins_turns else chat.turns
        return replace(chat, turns=[self._turn(turn) for turn in _linked(turns, self.nine_digit_ids)])

    def _turn(self, turn: Turn) -> Turn:
        turn = {key: value for key, value in turn.items() if key != "weight"}
        if "tool_calls" in turn and self.json_arguments:
            turn["tool_calls"] = [_with_json_arguments(call) for call in turn["tool_calls"]]
        if "tool_calls" in turn and self.omits_empty_content and not turn["content"]:
            turn["content"] = None
        return turn


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        """Use `source`, or else the tokenizer's template. With neither, each turn is one line."""
        self._tokenizer = tokenizer
        self.exists = bool(source or tokenizer.chat_template)
        self._source = source if self.exists else _LINE_BY_LINE
        # The library takes its own arguments for itself, so they would never reach the template.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {
            "documents"
        }
        self.knows_think_tags = "think>" in str(source or tokenizer.chat_template)

    def render(self, chat: Chat, awaiting_answer: bool = False) -> str:
        """Return the chat's text, or raise `Unfit`. `awaiting_answer` adds the generation prompt."""
        if reserved := self._reserved & chat.options.keys():
            raise Unfit(f"has {min(reserved)} in its chat_template_kwargs; remove it")
        turns = [_in_parts(turn) for turn in chat.turns] if self._wants_parts else chat.turns
        try:
            return self._apply(replace(chat, turns=turns), awaiting_answer)
        except Exception as error:  # A template is a program, and may raise anything.
            said = " ".join(str(error).split())
            raise Unfit(f'is refused by the chat template ("{said:.160}"); mend it, or {REMEDY}') from None

    def check_syntax(self) -> None:
        try:
            self._apply(Chat([{"role": "user", "content": "Hello"}]), True)
        except TemplateSyntaxError as error:
            raise TrainingError(
                f"adapter.chat_template: line {error.lineno} is not valid Jinja ({error.message}). Mend it."
            ) from None
        except Exception:  # Whatever else it raises is reported with the rows that it refuses.
            return

    @cached_property
    def _wants_parts(self) -> bool:
        """Tell whether the template reads content only as a list of typed parts, as some for images do."""
        turns = [{"role": "user", "content": "zqQUESTION"}, {"role": "assistant", "content": "zqANSWER"}]

        def shows(given: list[Turn]) -> bool:
            try:
                text = self._apply(Chat(given), False)
            except Exception:
                return False
            return all(turn["content"] in text for turn in turns)

        return not shows(turns) and shows([_in_parts(turn) for turn in turns])

    def _apply(self, chat: Chat, awaiting_answer: bool) -> str:
        missing = {name: "" for name in ("bos_token", "eos_token") if not getattr(self._tokenizer, name)}
        text = self._tokenizer.apply_chat_template(
            list(chat.turns),
            tools=list(chat.tools) or None,
            chat_template=self._source,
            add_generation_prompt=awaiting_answer,
            tokenize=False,
            **{**missing, **chat.options},
        )
        return str(text)


def read_template(path: Path, name: str) -> str:
    """Read a Jinja file, or the template in a JSON file such as tokenizer_config.json."""
    try:
        with path.open("rb") as file:
            raw = file.read(4 * MIB + 1)
        if len(raw) > 4 * MIB:
            raise UserError("it is over 4 MiB; check that it is the right file")
        text: Any = textfiles.decode(raw)
        if text.lstrip().removeprefix("{").lstrip().startswith('"'):
            found = json.loads(text)
            text = found.get("chat_template") if isinstance(found, dict) else found
        if not isinstance(text, str) or "messages" not in text:
            raise UserError("it holds no template that reads messages; give a model's chat_template.jinja")
    except OSError as error:
        raise TrainingError(
            f"adapter.chat_template: can't read {path} ({error.strerror}). Put the file beside the job file."
        ) from None
    except (UserError, ValueError) as error:
        raise TrainingError(f"adapter.chat_template: {name}: {error}.") from None
    return str(text)


def _joined(turns: Sequence[Turn]) -> list[Turn]:
    """Make one user turn of each run of system and user turns, and open with one."""
    joined: list[Turn] = []
    for is_asking, run in groupby(turns, lambda turn: turn["role"] in ("system", "user")):
        together = list(run)
        text = "\n\n".join(turn["content"] for turn in together)
        joined += [together[-1] | {"role": "user", "content": text}] if is_asking else together
    return joined if joined[0]["role"] == "user" else [{"role": "user", "content": ""}, *joined]


def _linked(turns: Sequence[Turn], renumber: bool) -> list[Turn]:
    """Give each tool result the name and id of its call, which templates look it up by."""
    linked: list[Turn] = []
    waiting: list[tuple[str | None, dict[str, Any]]] = []
    count = 0
    for turn in turns:
        if calls := turn.get("tool_calls"):
            waiting = []
            for call in calls:
                count += 1
                needs_id = renumber or (len(calls) > 1 and "id" not in call)
                waiting.append((call.get("id"), call | {"id": f"{count:09}"} if needs_id else call))
            turn = turn | {"tool_calls": [call for _, call in waiting]}
        elif turn["role"] == "tool" and waiting:
            by_id = [one for one in waiting if one[0] and one[0] == turn.get("tool_call_id")]
            by_name = [one for one in waiting if one[1]["function"]["name"] == turn.get("name")]
            waiting.remove(answered := (by_id or by_name or waiting)[0])
            call = answered[1]
            turn = {"name": call["function"]["name"]} | turn
            turn |= {"tool_call_id": call["id"]} if "id" in call else {}
        linked.append(turn)
    return linked


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _in_parts(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "text", "text": turn["content"] or ""}]}
