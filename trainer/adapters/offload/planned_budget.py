"""The token budget of a streamed or sharded base, planned from estimates before a pass runs.

Every pass fetches the base, so passes are made as large as they can be, by recomputing activations if need
be. Memory that is then left holds weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpufleet import base_layouts
from gpufleet.trainer_config import MARGIN, RUNTIME_MB, Answer, Question
from gpufleet.units import MIB, show_size

from ..base import Base, has_bf16
from ..estimate import estimate
from ..token_budget import TokenBudget, Trainee


@dataclass(frozen=True)
class _Plan:
    tokens: int
    recomputes: bool
    window_mb: float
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

    def shrink(self, failed_tokens: int) -> None:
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
        hungriest = max(group, key=lambda one: (one.row_tokens, one.lora.dropout > 0, one.lora.rank))
        rows = math.ceil(sum(one.batch_tokens for one in group) / hungriest.row_tokens / base.ranks)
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
        return _Plan(
            rows * base.ranks * hungriest.row_tokens, recomputes, answer.window_mb + spare_mb, peak_mb
        )

    def _estimate(self, adapter: Trainee, rows: int, recomputes: bool) -> Answer:
        device = self._base.device
        settings = adapter.lora.settings.model_copy(
            update={"batch_size": rows, "gradient_checkpointing": recomputes}
        )
        return _estimated(Question.about(settings, device.type, has_bf16(device)).model_dump_json())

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
            said += f" at full max_length, and there is only {show_size(self._room_mb)}"
        return f"{said}."


def budget_for(base: Base, limit_mb: int | None) -> TokenBudget:
    return (PlannedBudget if base.layout else TokenBudget)(base, limit_mb)


def _weights_mb(adapter: Trainee) -> float:
    return sum(one.nbytes for one in adapter.lora.parameters()) / MIB


@cache
def _estimated(question: str) -> Answer:
    return estimate(Question.model_validate_json(question), also_recomputed=False)
