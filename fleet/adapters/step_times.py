"""Rough times for one step of a fine-tune at full `max_length`, to compare the ways of holding its base."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import scheduler
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import Answer, Question
from gpufleet.units import MIB

# Assumed: the share of a device's matrix speed that training reaches, and the speeds of ordinary hardware.
_EFFICIENCY = 0.5
_TFLOPS_PER_CPU = 0.08
_BYTES_PER_S = {"ram": 12e9, "disk": 1.5e9}
_PCIE_MBIT_PER_S, _NVLINK_MBIT_PER_S = 80_000, 800_000
UNTESTED_MBIT_PER_S = 1000
# Unpacking 4-bit weights at each use.
_QUANTIZED_SLOWDOWN = 1.3


def tflops_of(cards: Sequence[scheduler.Card], cpus: float) -> float:
    """Return the matrix speed of the slowest of these cards, or with none, of the CPUs."""
    speeds = [card.speed or scheduler.table_speed(card.type) for card in cards]
    return scheduler.tflops_from_speed(min(speeds)) if speeds else _TFLOPS_PER_CPU * cpus


def mbit_per_s_among(cards: Sequence[scheduler.Card]) -> float:
    """Return the speed between a node's cards, by whether their names imply NVLink."""
    linked = [re.search("sxm|hbm3|h200|b[23]00", card.type, re.IGNORECASE) for card in cards]
    return _NVLINK_MBIT_PER_S if linked and all(linked) else _PCIE_MBIT_PER_S


@dataclass(frozen=True)
class Work:
    settings: AdapterSpec
    question: Question
    answer: Answer

    def plan(self, room_mb: float, rows: int | None = None) -> tuple[int, bool, float]:
        """Return a pass's rows, whether it recomputes, and the room left, as the trainer plans them."""
        rows = rows or self.settings.batch_size
        plain_mb, recomputed_mb = (
            mb / self.question.batch_size for mb in (self.answer.activations_mb, self.answer.recomputed_mb)
        )
        if rows * plain_mb <= room_mb:
            return rows, False, room_mb - rows * plain_mb
        rows = max(1, min(rows, int(room_mb / max(recomputed_mb, 1e-3))))
        return rows, True, max(0, room_mb - rows * recomputed_mb)

    def whole_s(self, tflops: float) -> float | None:
        return self._compute_s(tflops, self.settings.batch_size, recomputes=False) or None

    def quantized_s(self, tflops: float) -> float:
        return _QUANTIZED_SLOWDOWN * self._compute_s(tflops, self.settings.batch_size, recomputes=True)

    def streamed_s(
        self, tflops: float, rows: int, recomputes: bool, fetched_mb: float, from_ram: bool
    ) -> float:
        batch = self.settings.batch_size
        fetch_s = self._trips(batch, rows) * fetched_mb * MIB / _BYTES_PER_S["ram" if from_ram else "disk"]
        return max(fetch_s, self._compute_s(tflops, batch, recomputes))

    def sharded_s(
        self, tflops: float, ranks: int, rows_each: int, rows: int, recomputes: bool, mbit_per_s: float
    ) -> float:
        gathered_bits = 8 * self.answer.weights_mb * MIB * (ranks - 1) / ranks
        gather_s = self._trips(rows_each, rows) * gathered_bits / (mbit_per_s * 1e6)
        return max(gather_s, self._compute_s(tflops, rows_each, recomputes))

    def _trips(self, batch: int, rows: int) -> int:
        """Count how often a step goes through the weights: in each pass, forward and back."""
        return 2 * math.ceil(batch * self.settings.gradient_accumulation / rows)

    def _compute_s(self, tflops: float, batch: int, recomputes: bool) -> float:
        settings = self.settings
        tokens = (
            batch * settings.gradient_accumulation * settings.max_length * (1 + (settings.method == "dpo"))
        )
        # Two operations for each weight, forward and back. Frozen weights get no gradient of their own.
        trips = 3 if recomputes or settings.gradient_checkpointing else 2
        return tokens * 2 * self.answer.active_weights * trips / (tflops * 1e12 * _EFFICIENCY)
