"""Splits each answer of a chat into a prompt and a completion, and checks that nothing is lost.

Whatever the template: the prompt is its own generation prompt and holds every earlier turn and tool; the
completion holds the answer and nothing else; and it ends at a stop token.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from gpufleet.datasets import Example
from gpufleet.datasets.turns import Turn, split_reasoning

from .completions import THINKING_IS_OFF, next_role_marker, prompt_and_completion
from .outlines import NAMES, Outline, shape_of
from .template import REMEDY, THINKING, Chat, ChatTemplate, Dialect, Unfit

MAX_PLANS = 4096
_WRITTEN = ("content", "reasoning_content", "tool_calls")


@dataclass(frozen=True)
class Exchange:
    prompt: str
    completion: str
    trailer: str = ""
    """White space that the template puts after the stop token."""
    notes: tuple[str, ...] = ()
    may_shrink: bool = False
    """Whether the next prompt may be shorter than this one, as this one may hold past reasoning."""


@dataclass(frozen=True)
class _Plan:
    """How to render the chats of one shape."""

    dialect: Dialect
    insert_reasoning: bool
    inner_stops: int
    """How many stop tokens the template puts between an answer's parts."""
    ending: str
    """The stop token to add, if the template ends an answer with none."""
    notes: tuple[str, ...]


class ChatRenderer:
    def __init__(self, template: ChatTemplate, stops: Sequence[str], bos: str | None) -> None:
        """Set up rendering. The first of `stops` ends an answer where the template does not."""
        self._template, self._stops, self._bos = template, stops, bos or ""
        self._stop = re.compile("|".join(map(re.escape, sorted(stops, key=len, reverse=True))))
        self._plans: dict[Hashable, _Plan | str] = {}

    def chat_of(self, example: Example) -> Chat:
        """Return the chat with no special token of its own that the template would double."""
        turns = [self._tidied(turn) for turn in example.turns]
        thinks = any("reasoning_content" in turn for turn in turns if is_learned(turn))
        return Chat(turns, example.tools, {**(THINKING if thinks else {}), **example.template_options})

    def exchanges(self, chat: Chat) -> Iterator[Exchange]:
        """Yield an exchange for each answer to learn, or raise `Unfit`."""
        for at, turn in enumerate(chat.turns):
            if is_learned(turn):
                yield self._exchange(replace(chat, turns=chat.turns[: at + 1]))

    def prompt(self, chat: Chat) -> str:
        """Return the prompt that an answer to this chat would be learned after, or raise `Unfit`."""
        answered = replace(chat, turns=[*chat.turns, {"role": "assistant", "content": "An answer"}])
        written = self._plan(answered).dialect.written(answered)
        return self._template.render(replace(written, turns=written.turns[:-1]), awaiting_answer=True)

    def _tidied(self, turn: Turn) -> Turn:
        content = turn["content"].removeprefix(self._bos)
        while stop := next((stop for stop in self._stops if content.rstrip().endswith(stop)), None):
            content = content.rstrip().removesuffix(stop)
        if turn["role"] == "assistant" and self._template.knows_think_tags:
            inline, content = split_reasoning(content)
            if inline and inline != turn.get("reasoning_content", "").strip():
                both = "\n\n".join(filter(None, [turn.get("reasoning_content"), inline]))
                turn = turn | {"reasoning_content": both}
        return turn | {"content": content}

    def _exchange(self, chat: Chat) -> Exchange:
        plan, (*context, answer) = self._plan(chat), chat.turns
        if stop := self._stop.search(str([answer.get(key) for key in _WRITTEN])):
            raise Unfit(
                f"has the stop token {stop[0]} inside an answer, where the model would end; remove it"
            )
        prompt, completion = prompt_and_completion(
            self._template, plan.dialect.written(chat), plan.insert_reasoning
        )
        stops = list(self._stop.finditer(completion))[plan.inner_stops :]
        end = stops[0].end() if stops else len(completion.rstrip())
        completion, rest = (
            completion[:end] + ("" if stops else plan.ending or self._stops[0]),
            completion[end:],
        )
        if not _holds(completion, _words_of(answer)):
            raise Unfit(f"has an answer that the chat template cuts or rewrites; mend it, or {REMEDY}")
        notes = plan.notes
        # Tool results are left to the outline's check, as templates may write them as JSON strings.
        said = [turn["content"].rpartition("</think>")[2] for turn in context if turn["role"] != "tool"]
        if not _holds(prompt, [*said, *(tool["function"]["name"] for tool in chat.tools)]):
            notes += ("has a turn that the chat template shortens, as it would at inference",)
        may_shrink = any("reasoning_content" in turn for turn in context)
        return Exchange(prompt, completion, rest if stops and rest.isspace() else "", notes, may_shrink)

    def _plan(self, chat: Chat) -> _Plan:
        if (shape := shape_of(chat)) not in self._plans:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[shape] = self._find_plan(chat)
        if isinstance(plan := self._plans[shape], str):
            raise Unfit(plan)
        return plan

    def _find_plan(self, chat: Chat) -> _Plan | str:
        """Find a way of writing the chat in which the template drops nothing, or else say why none is."""
        outline, refusals, gaps = Outline(chat), [], []
        with_calls = (False, True) if any("tool_calls" in turn for turn in chat.turns) else (False,)
        with_reasoning = (False, True) if "reasoning_content" in chat.turns[-1] else (False,)
        for joins, inserts, *of_calls in product((False, True), with_reasoning, *[with_calls] * 3):
            written = (dialect := Dialect(joins, *of_calls)).written(outline.chat)
            try:
                prompt, completion = prompt_and_completion(self._template, written, inserts)
            except Unfit as refusal:
                refusals.append(str(refusal))
                continue
            missing = outline.missing(prompt, completion)
            if lost := [what for what in missing if what != NAMES]:
                gaps.append(lost)
                continue
            end = outline.end_of_pieces(completion)
            ending, notes = ("", []) if self._stop.search(completion, end) else self._ending(written)
            if missing:
                notes.append("has a speaker's name, which the chat template leaves out")
            if joins:
                notes.append("has system or user turns that the chat template takes only as one user turn")
            if inserts and "<think>" in completion and not self._template.knows_think_tags:
                notes.append(
                    "has reasoning, which the chat template has no place for; it goes in <think> tags"
                )
            return _Plan(dialect, inserts, len(self._stop.findall(completion, 0, end)), ending, tuple(notes))
        if THINKING_IS_OFF in refusals:
            return THINKING_IS_OFF
        if not gaps:
            return refusals[0]
        lacking = "the chat template has no place for" if self._template.exists else "need a chat template"
        fewest = min(gaps, key=len)
        return f"has {' and '.join(fewest)}, which {lacking}; {REMEDY}"

    def _ending(self, chat: Chat) -> tuple[str, list[str]]:
        """Choose a stop token where the template writes none. Some models stop at the next role marker."""
        try:
            found = self._stop.match(next_role_marker(self._template, chat).lstrip())
        except Unfit:
            found = None
        if found:
            return found[0], []
        stop = self._stops[0]
        return stop, [f"has answers that the chat template ends with no stop token, so {stop} is added"]


def is_learned(turn: Turn) -> bool:
    says_something = turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn
    return turn["role"] == "assistant" and turn.get("weight") != 0 and bool(says_something)


def _words_of(answer: Turn) -> list[str]:
    """List the texts of an answer that any template must write unchanged. Others may be escaped."""
    words = [answer["content"], answer.get("reasoning_content", "")]
    for call in answer.get("tool_calls", ()):
        named = [call["function"]["name"], *_leaves(call["function"]["arguments"])]
        words += [word for word in named if re.fullmatch(r"[\w .-]+", word, re.ASCII)]
    return words


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif isinstance(value, str):
        yield value


def _holds(text: str, pieces: Sequence[str]) -> bool:
    """Tell whether each piece is in the text. White space is the template's to change."""
    moved = [piece for piece in pieces if piece.strip() not in text]
    squeezed = "".join(text.split()) if moved else ""
    return all("".join(piece.split()) in squeezed for piece in moved)
