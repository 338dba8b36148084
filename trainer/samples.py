"""Turning examples into tokens, and tokens into batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import torch

from gpufleet.datasets import Example

from .errors import TrainingError

IGNORED = -100
# No token is longer than this, so the rest of an enormous example needn't be tokenised just to be cut.
MAX_CHARS_PER_TOKEN = 64


@dataclass(frozen=True, slots=True)
class Sample:
    tokens: torch.Tensor
    answer_start: int
    """The loss counts from this token on."""


@dataclass
class Samples:
    kept: list[Sample] = field(default_factory=list)
    cut: int = 0
    skipped: int = 0


def prompt_format(tokenizer: Any) -> str:
    return "chat template" if tokenizer.chat_template else "question, line break, answer"


def encode(example: Example, tokenizer: Any, max_chars: int) -> tuple[list[int], int]:
    """The tokens, and how many of them are the prompt."""
    text = example.text[:max_chars]
    if example.question is None:
        prompt, answer = [], tokenizer(text, verbose=False).input_ids
    else:
        prompt = _prompt(example.question[:max_chars], tokenizer)
        answer = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    end = tokenizer.eos_token_id
    if end is not None and answer[-1:] != [end]:
        answer = [*answer, end]
    return [*prompt, *answer], len(prompt)


def _prompt(question: str, tokenizer: Any) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    return list(tokenizer(question + "\n", verbose=False).input_ids)


def tokenise(examples: Iterable[Example], tokenizer: Any, max_length: int) -> Samples:
    """An example that is blank, or that the cut leaves with no answer token, is skipped."""
    samples = Samples()
    for example in examples:
        tokens, prompt_length = encode(example, tokenizer, max_length * MAX_CHARS_PER_TOKEN)
        # Nothing predicts the first token.
        answer_start = max(1, prompt_length)
        if not example.text.strip() or answer_start >= min(len(tokens), max_length):
            samples.skipped += 1
            continue
        samples.cut += len(tokens) > max_length
        samples.kept.append(Sample(torch.tensor(tokens[:max_length], dtype=torch.int32), answer_start))
    if not samples.kept:
        raise TrainingError(
            f"None of the {samples.skipped} examples has an answer token within {max_length} tokens. "
            "Raise adapter.max_length."
        )
    return samples


def batches(samples: list[Sample], batch_size: int, seed: int) -> Iterator[dict[str, torch.Tensor]]:
    """Without end. Each epoch is one permutation, seeded by `seed + epoch`."""
    for epoch in count():
        order = iter(
            torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed + epoch)).tolist()
        )
        while chosen := [samples[index] for index in islice(order, batch_size)]:
            yield collate(chosen)


def collate(samples: list[Sample]) -> dict[str, torch.Tensor]:
    """Padding is masked and never scored, so it needs no pad token."""
    shape = (len(samples), max(len(sample.tokens) for sample in samples))
    tokens, mask = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    labels = torch.full(shape, IGNORED)
    for row, sample in enumerate(samples):
        length = len(sample.tokens)
        tokens[row, :length], mask[row, :length] = sample.tokens, 1
        labels[row, sample.answer_start : length] = sample.tokens[sample.answer_start :]
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}
