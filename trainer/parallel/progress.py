"""Where training stands. Every rank keeps a copy, and changes it in the same way."""

import math
from dataclasses import asdict
from typing import Any

from gpufleet.ddp_spec import DdpSpec

from . import balancer
from .sample_tracker import SampleTracker


class Progress:
    """Counts epochs and steps. A step is one global batch, however the ranks split it."""

    def __init__(self, spec: DdpSpec, samples: int, world_size: int) -> None:
        self._spec = spec
        self.samples = samples
        self.global_batch = spec.batch_size * world_size
        self.version = 0
        self.epoch = 0
        self.evaluated_step = 0
        self.tracker = SampleTracker(self._epoch_length())
        self.tuning = balancer.AnchorTuning(min(spec.anchor, spec.max_anchor))
        self.times_s: dict[int, list[float]] = {}
        self.ratios: dict[int, float] = {}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.global_batch)

    @property
    def total_steps(self) -> int:
        return self._spec.steps or math.ceil(self._spec.epochs * self.steps_per_epoch)

    @property
    def step(self) -> int:
        return min(self.total_steps, math.ceil(self.step_at(self.tracker.done)))

    @property
    def finished(self) -> bool:
        return self.tracker.length == 0

    def step_at(self, samples_into_epoch: float) -> float:
        return self.epoch * self.steps_per_epoch + samples_into_epoch / self.global_batch

    def next_epoch(self) -> None:
        self.epoch += 1
        self.tracker = SampleTracker(self._epoch_length())

    def _epoch_length(self) -> int:
        steps_left = max(0, self.total_steps - self.epoch * self.steps_per_epoch)
        return min(self.samples, steps_left * self.global_batch)

    def record_times(self, times_s: dict[int, list[float]]) -> None:
        """Record step times, and forget the ranks that are not named, which have left."""
        self.times_s = {rank: balancer.recent(self.times_s.get(rank, []), times_s[rank]) for rank in times_s}
        if self._spec.balance:
            self.ratios = balancer.speed_ratios(self.times_s, self.ratios)

    def speeds(self, ranks: list[int], workers: list[int]) -> list[float]:
        """Return each rank's relative speed, or 0 if it is no worker. An untimed one is the slowest."""
        return [self.ratios.get(rank, 1.0) if rank in workers else 0.0 for rank in ranks]

    def to_json(self) -> dict[str, Any]:
        return {
            "global_batch": self.global_batch,
            "version": self.version,
            "epoch": self.epoch,
            "evaluated_step": self.evaluated_step,
            "committed": self.tracker.committed,
            "pace": asdict(self.tuning),
            "times_s": list(self.times_s.items()),
            "ratios": list(self.ratios.items()),
        }

    def load(self, state: dict[str, Any]) -> None:
        # The global batch stays as it began, so that the schedule means the same at any world size.
        self.global_batch = state["global_batch"]
        self.version, self.epoch = state["version"], state["epoch"]
        self.evaluated_step = state["evaluated_step"]
        self.tracker = SampleTracker(self._epoch_length(), state["committed"])
        self.tuning = balancer.AnchorTuning(**state["pace"])
        self.times_s, self.ratios = dict(state["times_s"]), dict(state["ratios"])
