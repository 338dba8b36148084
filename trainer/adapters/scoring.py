"""One pass through the model: the loss of each adapter's rows, and its gradients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from .base import Base
from .compacting import Compactor
from .lora import Block, Lora, Router
from .samples import Sample

# Logits are the largest tensors of a small model, so only this many tokens have them at a time.
LOGIT_CHUNK = {"cpu": 128, "cuda": 1024}


@dataclass(frozen=True)
class Row:
    lora: Lora
    sample: Sample
    weight: float
    """Of each scored token in the adapter's loss."""
    dropout_seed: int = 0


class Scorer:
    def __init__(self, base: Base, logit_chunk: int | None = None) -> None:
        self._base, self._router = base, Router(base)
        self._compactor = Compactor(base, self._router)
        self._chunk = logit_chunk or LOGIT_CHUNK[base.device.type]
        self._head_is_last = self._probe_head()

    def _probe_head(self) -> bool:
        """Some models cap or scale what their head gives, and so the head can't be run apart."""
        given: list[torch.Tensor] = []
        with self._base.head.register_forward_hook(lambda _, __, out: given.append(out)), torch.no_grad():
            logits = self._forward(torch.zeros((1, 2), dtype=torch.long, device=self._base.device))
        return bool(given) and logits is given[0]

    def score(self, rows: Sequence[Row], train: bool) -> dict[Lora, torch.Tensor]:
        """Each adapter's weighted loss. In training, its gradients are added to those that it has."""
        try:
            with torch.set_grad_enabled(train):
                rows, *scored = self._forward_rows(rows, train)
                losses = self._losses_and_gradients(*scored)
        finally:
            self._router.route()
            self._compactor.plan()
        counts: dict[Lora, int] = defaultdict(int)
        for row in rows:
            counts[row.lora] += row.sample.scored
        return {
            lora: part.sum() for lora, part in zip(counts, losses.split(list(counts.values())), strict=True)
        }

    def loss(self, rows: Sequence[Row]) -> torch.Tensor:
        """For a caller that runs the backward pass itself. It must do so before the next call."""
        _, scored, labels, weights = self._forward_rows(rows, torch.is_grad_enabled())
        if not self._head_is_last:
            return _weighted(scored, labels, weights).sum()

        def of_chunk(hidden: torch.Tensor, *targets: torch.Tensor) -> torch.Tensor:
            return _weighted(self._base.head(hidden), *targets).sum()

        chunks = zip(*(each.split(self._chunk) for each in (scored, labels, weights)), strict=True)
        return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum()

    def _batch(self, rows: Sequence[Row]) -> list[torch.Tensor]:
        """Padding follows the real tokens, which never attend to it, so it needs no mask and no pad token."""
        length = max(len(row.sample) for row in rows) - 1
        tokens = np.zeros((len(rows), length), np.int64)
        where, labels, weights = [], [], []
        for number, row in enumerate(rows):
            ids, scored = row.sample.ids, np.flatnonzero(row.sample.mask[1:])
            tokens[number, : len(ids) - 1] = ids[:-1]
            where.append(number * length + scored)
            labels.append(ids[scored + 1].astype(np.int64))
            weights.append(np.full(len(scored), row.weight, np.float32))
        arrays = (tokens, np.concatenate(where), np.concatenate(labels), np.concatenate(weights))
        return [torch.tensor(array, device=self._base.device) for array in arrays]

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._base.model(input_ids=tokens, use_cache=False).logits
        return logits

    def _forward_rows(
        self, rows: Sequence[Row], train: bool
    ) -> tuple[list[Row], torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows in their new order; then each scored token's input to the head, label and weight.

        Where the head can't be run apart, its logits stand in place of its input.
        """
        blocks, ordered = _in_blocks(rows, train)
        tokens, where, labels, weights = self._batch(ordered)
        self._router.route(blocks, tokens.shape[1])
        self._compactor.plan(blocks, [row.sample.ids[:-1] for row in ordered])
        chosen: list[torch.Tensor] = []

        def keep_scored_tokens(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            chosen.append(inputs[0].flatten(0, 1).index_select(0, where))
            return (chosen[0][:1].detach() if self._head_is_last else chosen[0])[None]

        with self._base.head.register_forward_pre_hook(keep_scored_tokens):
            logits = self._forward(tokens).flatten(0, 1)
        if self._head_is_last:
            return ordered, chosen[0], labels, weights
        return ordered, logits if chosen else logits[where], labels, weights

    def _losses_and_gradients(
        self, hidden: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        if not self._head_is_last:
            return _weighted_losses(hidden, labels, weights)
        losses, gradients = [], []
        for part, *targets in zip(
            *(each.split(self._chunk) for each in (hidden.detach(), labels, weights)), strict=True
        ):
            losses.append(
                _weighted_losses(self._base.head(part.requires_grad_(hidden.requires_grad)), *targets)
            )
            gradients += [] if part.grad is None else [part.grad]
        if gradients:
            hidden.backward(torch.cat(gradients))
        return torch.cat(losses)


def _weighted(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.float(), labels, reduction="none") * weights


def _weighted_losses(logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Runs the backward pass too, with the logits let go before it."""
    losses = _weighted(logits, labels, weights)
    del logits
    if losses.requires_grad:
        losses.sum().backward()
    return losses.detach()


def _in_blocks(rows: Sequence[Row], train: bool) -> tuple[list[Block], list[Row]]:
    """The blocks, and the rows in their order."""
    own: dict[Lora, list[Row]] = defaultdict(list)
    for row in rows:
        own[row.lora].append(row)
    alike: dict[tuple[int, int], list[Lora]] = defaultdict(list)
    for lora, its_rows in own.items():
        alike[lora.shape, len(its_rows)].append(lora)
    blocks = [
        Block(loras, rows_each, [own[lora][0].dropout_seed for lora in loras] if train else None)
        for (_, rows_each), loras in alike.items()
    ]
    return blocks, [row for block in blocks for lora in block.loras for row in own[lora]]
