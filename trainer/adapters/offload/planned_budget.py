"""The token budget of a streamed or sharded base, planned from estimates before a pass runs.

Every pass fetches the base, so passes are made as large as they can be, by recomputing activations if need
be. Memory that is then left holds weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from gpufleet import base_layouts
from gpufleet.trainer_config import MARGIN, RUNTIME_MB, Answer, Question
from gpufleet.units import MIB, show_size

from ..base import Base
from ..estimate import estimate
from ..token_budget import TokenBudget, Trainee, rows_of, sides_of


@dataclass(frozen=True)
class _Plan:
    tokens: int
    recomputes: bool
    window_mb: float
    spare_mb: float
    """Of the window, what it could do without."""
    peak_mb: float


class PlannedBudget(TokenBudget):
    def __init__(self, base: Base, limit_mb: int | None) -> None:
        super().__init__(base, limit_mb)
        self._must_recompute = base.recomputes
        self._room_mb = base.room_mb
        self._adapters: Sequence[Trainee] = ()
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._told: dict[str, _Plan] = {}
        self._peak_mb = 0.0
        # A routed expert sees tokens in an order of its own. Ranks can't find that out in mid-pass.
        self.can_fuse = not (base.ranks > 1 and any(".experts." in layer.name for layer in base.layers))

    @property
    def needs_measuring(self) -> bool:
        return False

    @property
    def pass_cost(self) -> float:
        return 1e9

    def forget(self, adapters: Sequence[Trainee]) -> None:
        self._adapters = adapters
        self._plans.clear()

    def tokens(self, group: Sequence[Trainee]) -> int:
        key = tuple(adapter.handle.config.job for adapter in group)
        if key not in self._plans:
            self._plans[key] = plan = self._plan(group)
            self._peak_mb = max(self._peak_mb, plan.peak_mb)
            for adapter in group:
                if self._told.get(adapter.handle.config.job) != plan:
                    self._told[adapter.handle.config.job] = plan
                    adapter.handle.say(self._in_words(plan))
        plan = self._plans[key]
        self._base.recomputes = plan.recomputes
        if self._base.window:
            self._base.window.resize(int(plan.window_mb * MIB))
        return int(min(self._ceiling, plan.tokens))

    @property
    def _has_spare(self) -> bool:
        return any(plan.spare_mb for plan in self._plans.values())

    def can_shrink(self, rows: int) -> bool:
        return rows > 1 or self._has_spare

    def shrink(self, failed_tokens: int) -> None:
        """Hold fewer weights, or if it holds no more than it must, take fewer tokens."""
        if not self._has_spare:
            super().shrink(failed_tokens)
        self._room_mb *= 0.9
        self._plans.clear()

    def measured(self) -> dict[str, Any]:
        """Return the run's figures, under names that don't correct the estimate for a base that fits."""
        figures, window = super().measured(), self._base.window
        found = {"device": figures["device"], "layout": "streamed" if window else "sharded"}
        found |= {"layout_peak_mb": figures["peak_memory_mb"], "planned_peak_mb": round(self._peak_mb)}
        return found | (
            {"bytes_read": window.tiers.bytes_from_files} if window else {"shards": self._base.ranks}
        )

    def _plan(self, group: Sequence[Trainee]) -> _Plan:
        """Plan for the group as if it were its hungriest adapter, with the rows of all."""
        base = self._base
        hungriest = max(group, key=lambda one: (_row_tokens(one), one.lora.dropout > 0, one.lora.rank))
        rows = math.ceil(
            sum(rows_of(one) * _row_tokens(one) for one in group) / _row_tokens(hungriest) / base.ranks
        )
        recomputes = self._must_recompute
        answer = self._estimate(hungriest, rows, recomputes)
        # Weights, two moments, and gradients. A shared pass also has a stacked copy, and gradients of that.
        held_mb = sum(_weights_mb(one) * (4 + (len(group) > 1 and one in group)) for one in self._adapters)
        least_mb = (
            base_layouts.streamed_mb(answer) if base.window else base_layouts.sharded_mb(answer, base.ranks)
        )
        fixed_mb = RUNTIME_MB[base.device.type] + held_mb + least_mb
        room_mb = self._room_mb / MARGIN - fixed_mb
        if answer.activations_mb > room_mb and base.can_recompute and not recomputes:
            answer = self._estimate(hungriest, rows, recomputes := True)
        while answer.activations_mb > room_mb and rows > 1:
            rows = max(1, math.floor(rows * room_mb / answer.activations_mb))
            answer = self._estimate(hungriest, rows, recomputes)
        spare_mb = 0.0
        if window := base.window:
            # With room for a block, its recomputation and its backward pass share one fetch.
            useful_mb = (window.total_bytes if base.keeps_weights else window.ahead) / MIB
            spare_mb = max(
                0,
                min(room_mb - answer.activations_mb, useful_mb, window.total_bytes / MIB - answer.window_mb),
            )
        peak_mb = fixed_mb + answer.activations_mb + spare_mb
        tokens = rows * base.ranks * _row_tokens(hungriest)
        return _Plan(tokens, recomputes, answer.window_mb + spare_mb, spare_mb, peak_mb)

    def _estimate(self, adapter: Trainee, rows: int, recomputes: bool) -> Answer:
        shape = {"batch_size": rows, "max_length": adapter.data.longest, "gradient_checkpointing": recomputes}
        settings, base = adapter.lora.settings.model_copy(update=shape), self._base
        return _estimated(
            Question.about(settings, base.device.type, base.dtype == torch.bfloat16).model_dump_json()
        )

    def _in_words(self, plan: _Plan) -> str:
        said = f"A pass takes up to {plan.tokens:,} tokens"
        if plan.recomputes and not self._must_recompute:
            said += ", and recomputes its activations to make them fit"
        if window := self._base.window:
            said += (
                f". {show_size(plan.window_mb)} of {show_size(window.total_bytes / MIB)} is held at a time"
            )
        said += f". That should take {show_size(plan.peak_mb)}"
        if plan.peak_mb > self._room_mb:
            said += f" for its longest rows, and there is only {show_size(self._room_mb)}"
        return f"{said}."


def budget_for(base: Base, limit_mb: int | None) -> TokenBudget:
    return (PlannedBudget if base.layout else TokenBudget)(base, limit_mb)


def _row_tokens(adapter: Trainee) -> int:
    return sides_of(adapter) * adapter.data.longest


def _weights_mb(adapter: Trainee) -> float:
    return sum(one.nbytes for one in adapter.lora.parameters()) / MIB


@cache
def _estimated(question: str) -> Answer:
    return estimate(Question.model_validate_json(question), also_recomputed=False)
