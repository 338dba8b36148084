"""Turning examples into tokens, each marked as learned or only read."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from gpufleet.datasets import Example
from gpufleet.datasets.turns import Turn

from .samples import Sample

# It names the cached samples, so it rises with any change to what this module gives.
VERSION = 3
# No token is longer than this, so the rest of an enormous example needn't be tokenised just to be cut.
MAX_CHARS_PER_TOKEN = 64
PLAIN = "plain text"

_STAND_IN = "\ue000answer\ue000"
_Spans = list[tuple[int, int]]


def prompt_format(example: Example, tokenizer: Any) -> str:
    if not example.turns:
        return PLAIN
    return "the model's chat template" if tokenizer.chat_template else "each turn followed by a line break"


def encode(example: Example, tokenizer: Any, max_length: int) -> tuple[Sample | None, bool]:
    """The sample, or None if no token is left to learn; and whether it was cut."""
    text, spans, is_templated = _render(example, tokenizer)
    if not spans:
        return None, False
    found = tokenizer(
        text[: max_length * MAX_CHARS_PER_TOKEN],
        add_special_tokens=not is_templated,
        return_offsets_mapping=tokenizer.is_fast,
        verbose=False,
    )
    ids = list(found.input_ids)
    if tokenizer.is_fast:
        mask = [
            any(start < last and first < end for start, end in spans) for first, last in found.offset_mapping
        ]
    else:
        count = [
            [len(tokenizer.encode(text[:at], add_special_tokens=False)) for at in span] for span in spans
        ]
        lead = int(not is_templated and ids[:1] == [tokenizer.bos_token_id])
        mask = [any(start <= at - lead < end for start, end in count) for at in range(len(ids))]
    if not is_templated and tokenizer.eos_token_id is not None:
        if ids[-1:] != [tokenizer.eos_token_id]:
            ids.append(tokenizer.eos_token_id)
        mask = [*mask[: len(ids) - 1], True]
    # What follows the last learned token can't change the loss.
    needed = max((at + 1 for at, learned in enumerate(mask) if learned), default=0)
    kept = min(needed, max_length)
    return Sample.of(ids[:kept], mask[:kept]) if any(mask[1:kept]) else None, needed > max_length


def prompt_text(turns: Sequence[Turn], tokenizer: Any) -> str:
    """What the model reads before it answers, just as in training."""
    if tokenizer.chat_template:
        return _templated(turns, tokenizer, True)
    return "".join(f"{turn['content']}\n" for turn in turns)


def _render(example: Example, tokenizer: Any) -> tuple[str, _Spans, bool]:
    """The text, the ranges of it that are learned, and whether a chat template made it."""
    if not example.turns:
        text = example.prompt + example.text
        return text, [(len(example.prompt), len(text))] if example.text.strip() else [], False
    answers = [
        at
        for at, turn in enumerate(example.turns)
        if turn["role"] == "assistant" and (turn["content"].strip() or "tool_calls" in turn)
    ]
    turns = example.turns[: max(answers, default=-1) + 1]
    if not answers:
        return "", [], False
    if not tokenizer.chat_template:
        ends = np.cumsum([len(turn["content"]) + 1 for turn in turns]).tolist()
        spans = [(ends[at] - len(turns[at]["content"]) - 1, ends[at]) for at in answers]
        return prompt_text(turns, tokenizer)[:-1], spans, False
    for attempt in (turns, _system_folded_in(turns)):
        try:
            return (*_through_template(attempt, tokenizer), True)
        except TemplateError:
            continue
    return "", [], True


def _system_folded_in(turns: Sequence[Turn]) -> Sequence[Turn]:
    """For a template that refuses system turns, or a chat that doesn't start with the user."""
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    rest = [turn for turn in turns if turn["role"] != "system"]
    opening = [rest.pop(0)["content"]] if rest[0]["role"] == "user" else []
    return [{"role": "user", "content": "\n\n".join([*system, *opening])}, *rest]


def _through_template(turns: Sequence[Turn], tokenizer: Any) -> tuple[str, _Spans]:
    text = _templated(turns, tokenizer, False)
    answers = (at for at, turn in enumerate(turns) if turn["role"] == "assistant")
    return text, [span for at in answers if (span := _span_of(at, turns, text, tokenizer))]


def _span_of(at: int, turns: Sequence[Turn], text: str, tokenizer: Any) -> tuple[int, int] | None:
    """From where the model would start to write this turn, through its end marker."""
    through = text if at == len(turns) - 1 else _templated(turns[: at + 1], tokenizer, False)
    if at and text.startswith(through):
        # A reasoning model's prompt ends in an opening tag that its finished turns don't have.
        prompt = _templated(turns[:at], tokenizer, True)
        return len(os.path.commonprefix([prompt, through])), len(through.rstrip())  # noqa: RUF071 (no paths)
    # The template rewrites earlier turns, so a stand-in shows where it puts this one.
    marked = [*turns[:at], {**turns[at], "content": _STAND_IN}, *turns[at + 1 :]]
    before, found, after = _templated(marked, tokenizer, False).partition(_STAND_IN)
    is_exact = found and text.startswith(before) and text.endswith(after)
    return (len(before), len(text) - len(after) + 1) if is_exact else None


def _templated(turns: Sequence[Turn], tokenizer: Any, awaiting_answer: bool) -> str:
    return str(
        tokenizer.apply_chat_template(list(turns), add_generation_prompt=awaiting_answer, tokenize=False)
    )
