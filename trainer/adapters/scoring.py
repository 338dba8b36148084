"""One pass through the model: the loss of each adapter's rows, and its gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from . import losses, objectives
from .base import Base
from .compacting import Compactor
from .lora import Lora
from .objectives import Row
from .routing import Block, Router, in_blocks
from .targets import never_called

# Logits are the largest tensors of a small model, so only this many tokens have them at a time.
LOGIT_CHUNK = {"cpu": 128, "cuda": 1024}


class Scorer:
    def __init__(self, base: Base, logit_chunk: int | None = None) -> None:
        self._base, self._router = base, Router(base)
        self._compactor = Compactor(base, self._router)
        self._chunk = logit_chunk or LOGIT_CHUNK[base.device.type]
        self._head_is_last = self._probe_head()

    def _probe_head(self) -> bool:
        """Tell whether the head's output is the logits. Some models cap or scale it afterwards."""
        given: list[torch.Tensor] = []
        with self._base.head.register_forward_hook(lambda _, __, out: given.append(out)), torch.no_grad():
            logits = self._forward(torch.zeros((1, 2), dtype=torch.long, device=self._base.device))
        return bool(given) and logits is given[0]

    def score(self, rows: Sequence[Row], train: bool) -> dict[Lora, torch.Tensor]:
        """Return each adapter's weighted figures, its loss first. In training, add to its gradients.

        Those are multiplied by the adapter's loss scale.
        """
        with self._one_pass(train):
            figures = self._figures(rows)
            total = torch.stack([own[0] * lora.loss_scale.factor for lora, own in figures.items()]).sum()
            if total.requires_grad:
                total.backward()
        return {lora: own.detach() for lora, own in figures.items()}

    def gradients(self, rows: Sequence[Row]) -> tuple[torch.Tensor, Sequence[torch.Tensor | None]]:
        """Return one adapter's weighted figures, and its scaled gradients, which it is not given."""
        lora = rows[0].lora
        with self._one_pass(train=True):
            own = self._figures(rows)[lora]
            if not own.requires_grad:
                raise never_called()
            loss = own[0] * lora.loss_scale.factor
            return own.detach(), torch.autograd.grad(loss, list(lora.parameters()), allow_unused=True)

    def _figures(self, rows: Sequence[Row]) -> dict[Lora, torch.Tensor]:
        own, token_losses = self._token_losses(rows)
        counts = [sum(side.scored for row in its_rows for side in row.sides) for its_rows in own.values()]
        parts = zip(own.items(), token_losses.split(counts), strict=True)
        return {lora: objectives.figures(its_rows, part) for (lora, its_rows), part in parts}

    def log_odds(self, pairs: Sequence[Row]) -> list[float]:
        """Return how much one adapter prefers each pair's chosen answer, in log-probability."""
        with self._one_pass(train=False):
            return objectives.log_odds(pairs, self._token_losses(pairs)[1]).tolist()

    @contextlib.contextmanager
    def _one_pass(self, train: bool) -> Iterator[None]:
        try:
            window = self._base.window
            with (
                torch.set_grad_enabled(train),
                window.one_pass(train) if window else contextlib.nullcontext(),
            ):
                yield
        finally:
            self._router.route()
            self._compactor.plan()

    def _batch(self, rows: Sequence[Row]) -> list[torch.Tensor]:
        """Return the padded tokens, and the position, label and weight of each scored token.

        Padding follows the real tokens, which never attend to it, so it needs no mask and no pad token.
        """
        sides = [(side, row.token_weight) for row in rows for side in row.sides]
        length = max(row.length for row in rows) - 1
        tokens = np.zeros((len(sides), length), np.int64)
        where, labels, weights = [], [], []
        for number, (side, weight) in enumerate(sides):
            ids, scored = side.ids, np.flatnonzero(side.mask[1:])
            tokens[number, : len(ids) - 1] = ids[:-1]
            where.append(number * length + scored)
            labels.append(ids[scored + 1].astype(np.int64))
            weights.append(np.full(len(scored), weight, np.float32))
        arrays = (tokens, np.concatenate(where), np.concatenate(labels), np.concatenate(weights))
        return [torch.tensor(array, device=self._base.device) for array in arrays]

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._base.model(input_ids=tokens, use_cache=False).logits
        return logits

    def _token_losses(self, rows: Sequence[Row]) -> tuple[dict[Lora, list[Row]], torch.Tensor]:
        """Return each adapter's rows, and in that order the weighted loss of each scored token."""
        (blocks, own), train = _in_blocks(rows), torch.is_grad_enabled()
        ordered, head = [row for its_rows in own.values() for row in its_rows], self._base.head
        tokens, where, labels, weights = self._batch(ordered)
        seeds = [2 * row.dropout_seed + side for row in ordered for side in range(len(row.sides))]
        self._router.route(blocks, tokens.shape[1], seeds if train else ())
        self._compactor.plan(blocks, [side.ids[:-1] for row in ordered for side in row.sides], train)
        chosen: list[torch.Tensor] = []

        def keep_scored_tokens(_: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            chosen.append(inputs[0].flatten(0, 1).index_select(0, where))
            return (chosen[0][:1].detach() if self._head_is_last else chosen[0])[None]

        with head.register_forward_pre_hook(keep_scored_tokens):
            logits = self._forward(tokens).flatten(0, 1)
        if not self._head_is_last:
            return own, losses.from_logits(logits if chosen else logits[where], labels, weights)
        through = losses.through_trained_head if rows[0].lora.whole.has(head) else losses.through_frozen_head
        return own, through(head, chosen[0], labels, weights, self._chunk)


def _in_blocks(rows: Sequence[Row]) -> tuple[list[Block], dict[Lora, list[Row]]]:
    """Return the blocks, and each adapter's rows in the blocks' order."""
    own: dict[Lora, list[Row]] = defaultdict(list)
    for row in rows:
        own[row.lora].append(row)
    blocks = in_blocks({lora: sum(len(row.sides) for row in its_rows) for lora, its_rows in own.items()})
    return blocks, {lora: own[lora] for block in blocks for lora in block.loras}
