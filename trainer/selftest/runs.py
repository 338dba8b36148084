"""Trains adapters in this process, and keeps what they report."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import TrainerConfig
from gpufleet.units import MIB

from ..adapters import files
from ..adapters.base import Base
from ..adapters.engine import Engine
from ..adapters.job_handles import JobHandle, queued
from .report import Failed


class Run(JobHandle):
    """An adapter job with its files in `folder`. It asks to stop once it has taken step `stop_at`."""

    def __init__(self, folder: Path, stop_at: int | None = None, config: Any = (), **settings: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        places = {"out": folder / "out", "checkpoints": folder / "checkpoints", "metrics": folder / "metrics"}
        given = {"job": folder.name, "name": "test", "settings": AdapterSpec(**settings), "folder": folder}
        super().__init__(TrainerConfig.model_validate(given | places | dict(config)))
        self.log, self._stop_at = "", stop_at
        self.exit_code: int | None = None
        self.points: list[dict[str, float]] = []
        self.stepped_s: list[float] = []

    def say(self, text: str) -> None:
        self.log += f"{text}\n"

    def leave(self, exit_code: int) -> None:
        self.exit_code = exit_code

    def report(self, *points: dict[str, float]) -> None:
        self.points += points
        self.stepped_s += [time.perf_counter() for point in points if "loss" in point]
        if points[-1]["step"] == self._stop_at:
            self.stop.set()

    def series(self, name: str) -> list[float]:
        return [point[name] for point in self.points if name in point]

    def must_have_ended_with(self, exit_code: int) -> None:
        if self.exit_code != exit_code:
            raise Failed(f"Training ended with code {self.exit_code}: {self.log.strip()[-600:]}")

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        self.must_have_ended_with(0)
        return load_file(self.config.out / files.WEIGHTS)

    @property
    def summary(self) -> Any:
        self.must_have_ended_with(0)
        return json.loads((self.config.out / "training.json").read_text())


def train(runs: Sequence[Run], base: Base, limit_mb: int | None = None) -> Run:
    """Train the runs over one base, and return the first."""
    Engine(base, runs[0].config.settings.schedule, limit_mb).run(queued(runs))
    return runs[0]


def allocated_peak_mb(run: Run, base: Base) -> float:
    """Return what training takes beyond the base, by the allocator's own record."""
    if base.device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        train([run], base).must_have_ended_with(0)
        return (torch.cuda.max_memory_allocated() - before) / MIB
    with torch.profiler.profile(profile_memory=True) as profile:
        train([run], base).must_have_ended_with(0)
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        peak = max(peak, live := live + event.nbytes())
    return peak / MIB
