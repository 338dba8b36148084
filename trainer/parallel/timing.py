"""What a rank measures about its own work, and tells the others at each boundary."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .sample_tracker import Range


@dataclass
class Report:
    rank: int
    steps: int = 0
    samples: int = 0
    loss_sum: float = 0
    loss_weight: float = 0
    # Other means that the loss function gave, weighted as the loss is.
    figure_sums: dict[str, float] = field(default_factory=dict)
    compute_s: float = 0
    # For the balancer: seconds a step, or a sample under sync.
    times_s: list[float] = field(default_factory=list)
    # One entry for each exchange. All ranks leave it together, so the shortest wait is the exchange itself.
    waits_s: list[float] = field(default_factory=list)
    # The work that this boundary commits.
    ranges: list[Range] = field(default_factory=list)
    changed_buffers: list[int] = field(default_factory=list)
    # These two are known only after an average, so they come with the next one.
    divergence: float | None = None
    average_s: float | None = None
    error_norm: float | None = None
    lr: float = 0
    bytes_sent: int = 0
    wants_stop: bool = False
    wants_checkpoint: bool = False
    # For `policy: auto`: seconds a sample in the passes, and seconds an optimizer step.
    speed: list[float] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return the fields, less the empty ones that a rank of release 0.1.0 would refuse."""
        return {k: v for k, v in vars(self).items() if v or k not in ("figure_sums", "speed")}


class Speedometer:
    """Adds up a rank's steps, with the optimizer's time apart, as that does not grow with the batch."""

    def __init__(self) -> None:
        self._is_warm = False
        self._steps: list[tuple[int, float, float]] = []

    def add(self, samples: int, passes_s: float, update_s: float) -> None:
        if samples and self._is_warm:
            self._steps.append((samples, passes_s, update_s))
        self._is_warm |= samples > 0

    def take(self) -> list[float]:
        """Return seconds a sample and seconds an update since the last call, or nothing if not timed."""
        steps, self._steps = self._steps, []
        if not steps:
            return []
        samples, passes_s, update_s = map(sum, zip(*steps, strict=True))
        return [passes_s / samples, update_s / len(steps)]


class Stopwatch:
    """Times what the device has done, and not only what it has been told to do."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began_s = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self.seconds += time.perf_counter() - began_s

    def take(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds
