"""Measures what a pass costs whatever its size, in tokens: launching its kernels, and reading the weights."""

import time
from collections.abc import Sequence

import torch

from .base import Base
from .lora import Lora
from .objectives import Row
from .out_of_memory import is_out_of_memory
from .samples import Sample
from .scoring import Scorer

# Enough to keep a fast card busy. Without gradients, so many tokens take little memory.
_ROWS, _LENGTH = 16, 256


def settle(base: Base, scorer: Scorer, lora: Lora) -> None:
    """Measure the cost on a card. The CPU keeps a fixed one, so that a seed always gives the same bits."""
    if base.device.type == "cuda" and not base.layout:
        base.pass_cost = measure(base, scorer, lora)
        torch.cuda.reset_peak_memory_stats()


def measure(base: Base, scorer: Scorer, lora: Lora, rows: int = _ROWS) -> float:
    """Return the time to train on one token, over the time that each token adds to a large pass."""
    length = min(_LENGTH, base.max_positions or _LENGTH)
    fixed_s = _seconds(scorer, _rows(base, lora, 1, 2), train=True)
    lora.zero_grad()
    while True:
        try:
            forward_s = _seconds(scorer, _rows(base, lora, rows, length), train=False)
        except RuntimeError as error:
            if rows == 1 or not is_out_of_memory(error):
                raise
            rows //= 2
        else:
            # Frozen weights get no gradients, so the way back costs what the way forward does.
            return fixed_s / (forward_s * (3 if base.recomputes else 2) / (rows * length))


def _rows(base: Base, lora: Lora, count: int, length: int) -> list[Row]:
    """Return rows of random tokens, of which only the last is scored."""
    vocabulary, generator = base.model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (count, length), generator=generator).tolist()
    return [Row(lora, Sample.of(one, [False] * (length - 1) + [True]), 1) for one in ids]


def _seconds(scorer: Scorer, rows: Sequence[Row], train: bool) -> float:
    """Time the quickest of three passes. The first also loads kernels."""
    times_s = []
    for _ in range(3):
        began_s = time.perf_counter()
        # Reading the result waits for the device.
        scorer.score(rows, train)[rows[0].lora].tolist()
        times_s.append(time.perf_counter() - began_s)
    return min(times_s)
