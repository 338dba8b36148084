"""One pass over a sharded base, with its rows dealt out among the ranks.

Rank 0 runs the usual engine, and alone has the data, the optimizers and the checkpoints. So a sharded run
shares its base, stops and resumes like any other, at any size. For each pass, it sends the adapters' weights
and the rows to the other ranks, and sums their gradients.
"""

import base64
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpufleet.adapter_spec import AdapterSpec

from ...errors import TrainingError
from ..base import Base
from ..lora import Lora
from ..objectives import FIGURES, Dpo, Row
from ..samples import Sample
from ..scoring import Scorer
from ..targets import Targets
from .ranks import Ranks


class _RankScorer(Scorer):
    def __init__(self, base: Base, ranks: Ranks) -> None:
        super().__init__(base)
        self._ranks = ranks

    def _take_part(self, work: str, loras: Sequence[Lora], rows: Sequence[Row]) -> Tensor:
        """Do this rank's rows. On rank 0, return each adapter's figures, or else each pair's log-odds."""
        for weights in (one for lora in loras for one in (lora.a, lora.b) if one.numel()):
            dist.broadcast(weights.detach(), 0)
        # Rank 0 has the optimizers to hold, so it gets the smallest share.
        share = slice(self._ranks.count - 1 - self._ranks.rank, None, self._ranks.count)
        # A rank with no rows still gathers the blocks with the others.
        own = rows[share] or [replace(rows[-1], weight=0)]
        device = self._base.device
        if work == "log_odds":
            found, total = super().log_odds(own), torch.zeros(len(rows), device=device)
            total[share] = torch.tensor(found[: len(rows[share])])
        else:
            total = torch.zeros(len(loras), len(FIGURES), device=device)
            for lora, figures in super().score(own, work == "train").items():
                total[loras.index(lora), : len(figures)] = figures
        self._base.model.reshard()
        for weights in (one for lora in loras for one in (lora.a, lora.b) if work == "train"):
            weights.grad = torch.zeros_like(weights) if weights.grad is None else weights.grad
            dist.reduce(weights.grad, 0)
        dist.reduce(total, 0)
        return total


class LeadScorer(_RankScorer):
    def __init__(self, base: Base, ranks: Ranks) -> None:
        super().__init__(base, ranks)
        self._numbers: weakref.WeakKeyDictionary[Lora, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self.failure: TrainingError | None = None

    def score(self, rows: Sequence[Row], train: bool) -> dict[Lora, Tensor]:
        widths = {row.lora: len(FIGURES) if row.dpo else 1 for row in rows}
        total = self._lead("train" if train else "evaluate", list(widths), rows)
        return {lora: figures[:width] for (lora, width), figures in zip(widths.items(), total, strict=True)}

    def log_odds(self, pairs: Sequence[Row]) -> list[float]:
        return self._lead("log_odds", [pairs[0].lora], pairs).tolist()

    def _lead(self, work: str, loras: list[Lora], rows: Sequence[Row]) -> Tensor:
        """Run a pass on all ranks. After one that failed, they are out of step, and no other can run."""
        if self.failure:
            raise self.failure
        new = [lora for lora in loras if lora not in self._numbers]
        self._numbers.update({lora: next(self._counter) for lora in new})
        message = {
            "work": work,
            "recomputes": self._base.recomputes,
            "live": list(self._numbers.values()),
            "new": [
                [self._numbers[one], one.settings.model_dump(mode="json"), bool(one.layers)] for one in new
            ],
            "loras": [[self._numbers[lora], lora.loss_scale.factor] for lora in loras],
            "rows": [_encoded(row, loras) for row in rows],
        }
        try:
            self._ranks.send(message)
            return self._take_part(work, loras, rows)
        except Exception as error:
            self.failure = self._ranks.explain(error)
            raise self.failure from error


class Follower(_RankScorer):
    def follow(self) -> int:
        """Take part in rank 0's passes until it ends. Return the exit code that it gives."""
        known: dict[int, Lora] = {}
        while not isinstance(message := self._ranks.receive(), int):
            self._base.recomputes = message["recomputes"]
            known = {number: lora for number, lora in known.items() if number in message["live"]}
            for number, settings, has_layers in message["new"]:
                known[number] = Lora(self._base, AdapterSpec(**settings), None if has_layers else Targets())
            for number, factor in message["loras"]:
                known[number].loss_scale.factor = factor
            loras = [known[number] for number, _ in message["loras"]]
            self._take_part(message["work"], loras, [_decoded(row, loras) for row in message["rows"]])
            for lora in loras:
                lora.zero_grad()
        return message


def _encoded(row: Row, loras: list[Lora]) -> list[Any]:
    sample, beta = base64.b64encode(row.sample.stored).decode(), row.dpo and row.dpo.beta
    return [loras.index(row.lora), sample, row.weight, row.dropout_seed, beta, row.reference_log_odds]


def _decoded(encoded: list[Any], loras: list[Lora]) -> Row:
    place, sample, weight, seed, beta, reference_log_odds = encoded
    # Rank 0 has filled in the reference's figure, so the reference itself is not needed.
    dpo = Dpo(beta, loras[place], b"") if beta else None
    return Row(loras[place], Sample(base64.b64decode(sample)), weight, seed, dpo, reference_log_odds)
