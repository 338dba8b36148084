"""Presents one rank's copy of an adapter as a job for the data-parallel engine."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from gpufleet.injob import report
from gpufleet.trainer_config import TrainerConfig

from ..parallel.hooks import Hooks
from ..parallel.rank_info import read_rank_info, visible_cards
from . import files, microbatches, pass_cost, results
from .adapter_state import learning_rate
from .base import choose_device, load_outline
from .job_handles import JobHandle, LocalHandle
from .lora import Lora
from .objectives import FIGURES, Row, units_in
from .offload.choosing import load_to_fit
from .offload.planned_budget import budget_for
from .references import References, dpo_of
from .samples import Sample
from .scoring import Scorer
from .screening import screened_data


class Replica:
    def __init__(self, config: TrainerConfig) -> None:
        self._config, self._settings = config, config.settings
        self.handle: JobHandle = LocalHandle(config)
        self.hooks = Hooks(starts_afresh=True)

    def build(self, _: dict[str, Any]) -> dict[str, Any]:
        settings, config = self._settings, self._config
        outline = load_outline(settings)
        self.data = screened_data(self.handle, outline)
        outline.check(settings)
        ram_mb = config.ram_mb and config.ram_mb // read_rank_info(len(visible_cards())).per_node
        self._base = load_to_fit(
            settings, outline, choose_device(), config.vram_mb, ram_mb, self.data.longest
        )
        self.lora = lora = Lora(self._base, settings)
        self._scorer, self._budget = Scorer(self._base), budget_for(self._base, None)
        self._budget.forget([self])
        pass_cost.settle(self._base, self._scorer, lora)
        if self._config.start_from:
            files.load_into(lora, self._config.start_from)
        self._references, self._dpo = References(self._scorer), dpo_of(self._config, self._base)
        self.hooks.best = results.best_for(settings, self.data.held_out_count)
        notes = [self.data.in_words(), *results.opening_notes(config, lora), self._base.layout]
        print(*filter(None, notes), sep="\n", flush=True)
        return {
            "model": lora,
            "dataset": self.data,
            "eval_dataset": [sample.stored for sample in self.data.held_out()] or None,
            "collate": list,
            "loss": self._loss,
            "optimizer": partial(torch.optim.AdamW, lr=settings.lr, weight_decay=settings.weight_decay),
            "lr_scheduler": lambda optimizer, total: LambdaLR(
                optimizer, lambda step: learning_rate(settings, min(step, total - 1), total) / settings.lr
            ),
        }

    def _loss(self, lora: Lora, batch: list[bytes]) -> tuple[torch.Tensor, int, dict[str, float]]:
        """Return the batch's mean loss, the tokens or pairs that it is the mean over, and DPO's rewards."""
        samples = [Sample(stored) for stored in batch]
        units, seeds = units_in(samples, self._dpo), torch.randint(2**31, (len(samples),)).tolist()
        rows = [Row(lora, one, 1 / units, seed, self._dpo) for one, seed in zip(samples, seeds, strict=True)]
        while True:
            figures, gradients = self._in_passes(rows)
            if not gradients or lora.loss_scale.undo(list(gradients.values())):
                break
        # The engine runs the backward pass itself, so it gets a loss that has this value and these gradients.
        linear = sum(torch.dot(weights.flatten(), own.flatten()) for weights, own in gradients.items())
        linear = torch.as_tensor(linear)
        loss = figures[0] + (linear - linear.detach())
        return loss, units, dict(zip(FIGURES[1:], figures[1:].tolist(), strict=False))

    def _in_passes(self, rows: list[Row]) -> tuple[torch.Tensor, dict[torch.Tensor, torch.Tensor]]:
        """Return the rows' figures and gradients, summed over passes no larger than was estimated."""
        lengths, heights = [row.length for row in rows], [len(row.sides) for row in rows]
        figures, sums = [], dict[torch.Tensor, torch.Tensor]()
        for part in microbatches.cut(lengths, self._budget.tokens([self]), self._budget.pass_cost, heights):
            batch = self._references.fill_in([rows[at] for at in part])
            if not torch.is_grad_enabled():
                figures.append(self._scorer.score(batch, train=False)[self.lora])
                continue
            own, gradients = self._scorer.gradients(batch)
            figures.append(own)
            for weights, gradient in zip(self.lora.parameters(), gradients, strict=True):
                if gradient is not None:
                    sums[weights] = sums[weights].add_(gradient) if weights in sums else gradient
        return torch.stack(figures).sum(dim=0), sums

    def save(self, lora: torch.nn.Module, out: Path) -> None:
        """Save the adapter, with a summary read back from the metrics that the engine wrote."""
        assert isinstance(lora, Lora) and self._config.metrics
        points = [json.loads(line) for line in self._config.metrics.read_text().splitlines()]
        series = {name: [point[name] for point in points if name in point] for name in FIGURES}
        tenth, steps = max(1, len(series["loss"]) // 10), max(point.get("step", 0) for point in points)
        ends = {
            "first": {name: values[:tenth] for name, values in series.items()},
            "last": {name: values[-tenth:] for name, values in series.items()},
        }
        validation = {
            name: one[f"eval_{name}"] for one in points for name in FIGURES if f"eval_{name}" in one
        }
        if validation:
            report(step=steps, total_steps=steps, **{f"val_{name}": one for name, one in validation.items()})
        summary = results.conclude(lora, self._settings, steps, ends, validation, self.hooks.best)
        files.save(out, self._config.name, lora, self._base, self._settings, summary | self.data.facts())
        self.data.save_template(out)
        print(results.in_words(summary), flush=True)
