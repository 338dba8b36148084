"""Splits a chat's last turn into what the model reads at inference, and what it must then write."""

import re
from dataclasses import replace

from gpufleet.datasets.turns import Turn

from .template import REMEDY, Chat, ChatTemplate, Unfit

THINKING_IS_OFF = "has reasoning, but its prompt turns thinking off; check its chat_template_kwargs"

_ANCHOR, _ANSWER, _THOUGHT = "zqANCHORqz", "zqANSWERqz", "zqTHOUGHTqz"
_PLAIN_ANSWER: Turn = {"role": "assistant", "content": _ANSWER}
_PLAIN_CALL: Turn = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": _ANSWER, "arguments": {}}}],
}
_OPEN_TAG = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)\w*[>\]])(\s*)\Z", re.IGNORECASE)
_OPEN_CHANNEL = re.compile(r"(think|thought|reason|analysis)\w*\s*\Z", re.IGNORECASE)
_UNALIGNED = f"has an answer that the chat template writes otherwise than it asks for it; {REMEDY}"


def prompt_and_completion(template: ChatTemplate, chat: Chat, insert_reasoning: bool) -> tuple[str, str]:
    """Return the generation prompt for the chat's last turn, and the text that follows it.

    With `insert_reasoning`, the turn's reasoning is put in by hand, for a template that would leave it out.
    """
    *context, answer = chat.turns
    if not context:
        prompt = _opening_prompt(template, chat)
        if insert_reasoning or not (whole := template.render(chat)).startswith(prompt):
            raise Unfit(_UNALIGNED)
        return prompt, whole.removeprefix(prompt)
    prompt = template.render(replace(chat, turns=context), awaiting_answer=True)
    if not insert_reasoning and (whole := template.render(chat)).startswith(prompt):
        return prompt, whole.removeprefix(prompt)
    tails = _Tails(template, chat)
    if not insert_reasoning and (tail := tails.of(answer)).startswith(tails.prompt):
        return prompt, tail.removeprefix(tails.prompt)
    if "reasoning_content" in answer and not insert_reasoning:
        raise Unfit(_UNALIGNED)
    bare = {key: value for key, value in answer.items() if key != "reasoning_content"}
    return prompt, tails.reasoning_block(answer.get("reasoning_content", "").strip()) + tails.body(bare)


def _opening_prompt(template: ChatTemplate, chat: Chat) -> str:
    """Return the prompt for an answer that opens a chat. The library renders no chat that has no turns."""
    opening = template.render(replace(chat, turns=[_PLAIN_ANSWER])).partition(_ANSWER)[0]
    question = replace(chat, turns=[{"role": "user", "content": _ANCHOR}])
    cue = template.render(question, awaiting_answer=True).removeprefix(template.render(question))
    return "".join(opening.rpartition(cue)[:2]) if cue and cue in opening else opening


def next_role_marker(template: ChatTemplate, chat: Chat) -> str:
    """Return what stands between the chat's last answer and the words of the turn after it."""
    *context, answer = chat.turns
    calls = "tool_calls" in answer
    follower = {"role": "tool" if calls else "user", "content": _ANCHOR}
    turns = [*context, _PLAIN_CALL if calls else _PLAIN_ANSWER]
    ending = template.render(replace(chat, turns=turns)).rpartition(_ANSWER)[2]
    between = template.render(replace(chat, turns=[*turns, follower])).partition(_ANSWER)[2]
    return between.partition(_ANCHOR)[0].removeprefix(ending)


class _Tails:
    """Renderings from the end of the last turn before the answer.

    What comes earlier may differ between a prompt and a finished chat: some templates move the system
    prompt, or drop past reasoning.
    """

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        *earlier, last, _ = chat.turns
        self._template, self._chat = template, chat
        self._context = [*earlier, last | {"content": (last["content"] or "") + _ANCHOR}]
        self.prompt = self.of()
        self._header = self.of(_PLAIN_ANSWER).partition(_ANSWER)[0]

    def of(self, *answer: Turn) -> str:
        chat = replace(self._chat, turns=[*self._context, *answer])
        return self._template.render(chat, awaiting_answer=not answer).rpartition(_ANCHOR)[2]

    def body(self, answer: Turn) -> str:
        """Return the answer's own text and its ending, without the header of its turn."""
        tail = self.of(answer)
        for header in (self._header, self._header.rstrip()):
            if tail.startswith(header):
                return tail.removeprefix(header)
        raise Unfit(_UNALIGNED)

    def reasoning_block(self, reasoning: str) -> str:
        """Return what leads from the prompt to an answer's body. It closes a block that the prompt opens."""
        if native := self._native_block():
            return native.replace(_THOUGHT, reasoning)
        if opened := _OPEN_TAG.search(self.prompt):
            bracket, name, space = opened.groups()
            closing = f"{bracket}/{name}"
            after = self._header.rpartition(closing)[2] if closing in self._header else "\n\n"
            return f"{reasoning}{space}{closing}{after}"
        if _OPEN_CHANNEL.search(self.prompt):
            raise Unfit(_UNALIGNED)
        if not reasoning:
            return ""
        if not self._header.startswith(self.prompt) or "</think>" in self._header:
            raise Unfit(THINKING_IS_OFF)
        return f"{self._header.removeprefix(self.prompt)}<think>\n{reasoning}\n</think>\n\n"

    def _native_block(self) -> str:
        """Find how the template writes reasoning, which some do only before a call."""
        for stand_in in (_PLAIN_ANSWER, _PLAIN_CALL):
            try:
                body, tail = self.body(stand_in), self.of(stand_in | {"reasoning_content": _THOUGHT})
            except Unfit:
                continue
            if _THOUGHT in tail and tail.startswith(self.prompt) and tail.endswith(body):
                return tail.removeprefix(self.prompt).removesuffix(body)
        return ""
