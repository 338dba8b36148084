"""`cadence` and `async`: ranks step on their own, and then average how far their parameters have moved."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from gpufleet.ddp_spec import DdpSpec

from .. import balancer
from ..dataloader import BatchLoader
from ..net.group import Group
from ..outer import OuterOptimizer
from ..progress import Progress
from ..replica import Replica
from ..sample_tracker import Range, as_ranges
from ..timing import Report
from .base import Batch, Round, average_buffers, share_reports
from .windows import Window, Windowed


@dataclass(frozen=True)
class Average:
    reports: list[Report]
    consensus: Tensor
    # What this rank sent, less the consensus.
    gap: Tensor
    buffers: tuple[list[int], Sequence[Tensor]]
    left_out: Tensor | None
    divergence: float
    took_s: float


class Cadence(Windowed):
    has_own_optimizer = True

    def __init__(
        self,
        spec: DdpSpec,
        replica: Replica,
        loader: BatchLoader,
        progress: Progress,
        stamp: Callable[[Report], None],
    ) -> None:
        super().__init__(spec, replica, loader, progress, stamp)
        self._outer = OuterOptimizer(spec)
        # The batches that are in the replica and not yet in the base. They outlive a change of group.
        self._trained: list[list[int]] = []
        self.ahead: Window | None = None

    def join(self, group: Group) -> None:
        super().join(group)
        self.ahead = None

    def uncommitted(self) -> list[Range]:
        return as_ranges(position for batch in self._trained for position in batch)

    def state(self) -> dict[str, Any]:
        return super().state() | {"velocity": self._outer.velocity}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._outer.velocity = state.get("velocity")
        self._trained = []

    def train_on(self, positions: list[int]) -> Iterator[Batch]:
        with self.computing.running():
            yield self.batch(positions)
        passes_s = self.computing.seconds
        with self.computing.running():
            self.replica.descend()
        self.speedometer.add(len(positions), passes_s, self.computing.seconds - passes_s)
        self.replica.own_steps += 1
        self._trained.append(positions)

    def round(self) -> Round:
        window, self.ahead = self.ahead or self.plan(), None
        yield from self.finish(window)
        report = self.take_report()
        report.steps, report.ranges = len(self._trained), self.uncommitted()
        own, buffers = self.replica.vector(), self.replica.copy_buffers()
        in_flight = self.group.submit(partial(self._average, self.group, report, self.base, own, buffers))
        yield from self.while_averaging(in_flight)
        with self.waiting.running():
            average = self.group.view.wait(in_flight)
        self._adopt(average)
        del self._trained[: report.steps]
        self.commit(average.reports)
        return average.reports

    def flush(self) -> None:
        # What bf16 holds back is one rounding, which is not worth an exchange.
        if self.spec.compression == "topk" and self.feedback.error is not None:
            group, error = self.group, self.feedback.error.clone()
            self.base = self.base + group.run(lambda: group.sum_exactly(error))
            self.feedback.error.zero_()
            self.replica.assign(self.base)
            self.progress.version += 1

    def while_averaging(self, in_flight: Future[Average]) -> Iterator[Batch]:
        """Yield the batches to train on while the average is in flight."""
        yield from ()

    def follow(self, average: Average) -> None:
        self.replica.assign(self.base)
        self.feedback.commit(average.left_out)

    def _average(
        self, group: Group, report: Report, base: Tensor, own: Tensor, buffers: list[Tensor]
    ) -> Average:
        """Compute the consensus on the group's thread, changing no state."""
        reports = share_reports(group, report)
        began_s = time.perf_counter()
        weight = balancer.consensus_weights([each.steps for each in reports], self.spec.gamma)[group.index]
        payload, left_out = self.feedback.encode((own - base).mul_(weight))
        consensus = group.sum(payload, self.spec.compression, len(base)).add_(base)
        averaged = average_buffers(group, reports, buffers)
        gap = own.sub_(consensus)
        divergence = float(gap.norm()) / (float(consensus.norm()) or 1) if weight else 0.0
        return Average(reports, consensus, gap, averaged, left_out, divergence, time.perf_counter() - began_s)

    def _adopt(self, average: Average) -> None:
        self.base = self._outer.step(self.base, average.consensus)
        self.follow(average)
        self.replica.agree_on_buffers(*average.buffers)
        self.report.divergence, self.report.average_s = average.divergence, average.took_s
        self.report.waits_s.append(self.waiting.take())


class Async(Cadence):
    """Trains on while an average is in flight. Those steps are the first of the next window."""

    divergence_limit = balancer.BLENDED_DIVERGENCE_LIMIT

    def follow(self, average: Average) -> None:
        """Blend towards the consensus: `W = (1 - a) W + a consensus`, for the W that was sent.

        Steps taken since are kept whole, or their samples would count for less. So is the outer optimizer's
        own move, or the next window would vote to undo it.
        """
        alpha = self.spec.easgd_alpha
        blended = self.replica.vector().sub_(average.gap, alpha=alpha)
        self.replica.assign(blended.add_(self.base - average.consensus))
        self.feedback.commit(average.left_out, share=alpha)

    def while_averaging(self, in_flight: Future[Average]) -> Iterator[Batch]:
        if self.progress.tracker.available:
            limit = math.inf if self.spec.max_overshoot is None else self.spec.max_overshoot
            window = self.ahead = self.plan()
            yield from self.work(window, lambda: window.steps_taken < limit and not in_flight.done())
