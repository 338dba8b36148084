"""One rank's copy of an adapter, in the terms of the data-parallel engine."""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from gpufleet.injob import report
from gpufleet.tickets import Ticket

from . import files
from .base import choose_device, load_base
from .data import Data
from .lora import Lora
from .member import learning_rate
from .samples import Sample
from .scoring import Row, Scorer


class Replica:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._settings = ticket, ticket.settings

    def build(self, _: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings
        self._base = load_base(settings, choose_device())
        self._scorer, lora = Scorer(self._base), Lora(self._base, settings)
        if self._ticket.start_from:
            files.load_into(lora, self._ticket.start_from)
        self._data = Data.of(self._ticket, self._base)
        print(self._data.in_words(), flush=True)
        return {
            "model": lora,
            "dataset": self._data,
            "eval_dataset": [sample.stored for sample in self._data.held_out()] or None,
            "collate": list,
            "loss": self._loss,
            "optimizer": partial(torch.optim.AdamW, lr=settings.lr, weight_decay=settings.weight_decay),
            "lr_scheduler": lambda optimizer, total: LambdaLR(
                optimizer, lambda step: learning_rate(settings, min(step, total - 1), total) / settings.lr
            ),
        }

    def _loss(self, lora: Lora, batch: list[bytes]) -> tuple[torch.Tensor, int]:
        samples = [Sample(stored) for stored in batch]
        tokens, dropout_seed = sum(sample.scored for sample in samples), int(torch.randint(2**31, ()))
        return self._scorer.loss([Row(lora, sample, 1 / tokens, dropout_seed) for sample in samples]), tokens

    def save(self, lora: torch.nn.Module, out: Path) -> None:
        """The engine has reported the losses, so they are read back from the metrics."""
        assert isinstance(lora, Lora) and self._ticket.metrics
        points = [json.loads(line) for line in self._ticket.metrics.read_text().splitlines()]
        losses, checks = (
            [point[name] for point in points if name in point] for name in ("loss", "eval_loss")
        )
        tenth, steps = max(1, len(losses) // 10), max(point.get("step", 0) for point in points)
        results = {
            "steps": steps,
            "first_loss": statistics.mean(losses[:tenth]) if losses else None,
            "last_loss": statistics.mean(losses[-tenth:]) if losses else None,
            "val_loss": checks[-1] if checks else None,
            **self._data.facts(),
        }
        if checks:
            report(step=steps, total_steps=steps, val_loss=checks[-1])
        files.save(out, self._ticket.name, lora, self._base, self._settings, results)
        self._data.save_template(out)
