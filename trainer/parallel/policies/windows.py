"""Windows: between two boundaries, each rank takes as many steps as its speed allows."""

import contextlib
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from gpufleet.ddp_spec import DdpSpec

from .. import balancer
from ..dataloader import BatchLoader
from ..net.group import Group
from ..progress import Progress
from ..replica import Replica
from ..timing import Report
from .base import Batch, Policy

_STEPS_TO_TIME = 2


@dataclass
class Window:
    number: int
    # Each batch's positions, and where in the learning-rate schedule the whole group is by then.
    batches: deque[tuple[list[int], float]]
    steps_taken: int = 0


class Windowed(Policy):
    """A policy whose replica moves away from `base`, the committed parameters, during a window."""

    divergence_limit = balancer.DIVERGENCE_LIMIT

    def __init__(
        self,
        spec: DdpSpec,
        replica: Replica,
        loader: BatchLoader,
        progress: Progress,
        stamp: Callable[[Report], None],
    ) -> None:
        super().__init__(spec, replica, loader, progress, stamp)
        self.base = replica.vector()

    @abstractmethod
    def train_on(self, positions: list[int]) -> Iterator[Batch]:
        """Take one step on the samples at these positions."""

    def join(self, group: Group) -> None:
        super().join(group)
        self._windows = 0

    def load(self, state: dict[str, Any]) -> None:
        # Parameters in a narrower type than float32 hold only a rounded copy of the base.
        self.base = state["base"].to(self.replica.device) if "base" in state else self.replica.vector()

    def state(self) -> dict[str, Any]:
        rounded = any(parameter.element_size() < 4 for parameter in self.replica.parameters)
        return {"base": self.base} if rounded else {}

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        own = [parameter.detach().clone() for parameter in self.replica.parameters]
        self.replica.assign(self.base)
        try:
            yield
        finally:
            for parameter, values in zip(self.replica.parameters, own, strict=True):
                parameter.detach().copy_(values)

    def close(self) -> None:
        self.replica.assign(self.base)

    def plan(self) -> Window:
        """Lend every rank its part of the next window, and return this rank's."""
        progress, tracker, size = self.progress, self.progress.tracker, self.spec.batch_size
        counts = self._counts()
        total = min(tracker.available, sum(counts) * size)
        # An epoch's last window is shared out by the sample, or a slow rank's one batch could outlast it.
        shares = [count * size for count in counts]
        if total < sum(shares):
            shares = balancer.apportion(total, counts, least=min(2, size))
        before = tracker.length - tracker.available
        mine = [tracker.lend(share) for share in shares][self.group.index]
        self.loader.expect(progress.epoch, mine)
        if not mine:
            # Rank 0's schedule is charted and checkpointed, also when it takes no steps.
            self.replica.schedule(progress.step_at(before))
        if self.group.rank not in self.group.view.workers:
            # Its optimizer falls behind, and must not be taken for the one that has learned most.
            self.replica.own_steps = 0
        self._windows += 1
        steps = math.ceil(len(mine) / size)
        edges = [len(mine) * step // steps for step in range(steps)] + [len(mine)]
        batches = deque(
            (mine[start:end], progress.step_at(before + total * start / len(mine)))
            for start, end in pairwise(edges)
        )
        return Window(self._windows, batches)

    def _counts(self) -> list[int]:
        progress, members = self.progress, self.group.members
        counts = balancer.step_counts(progress.tuning.anchor, self.speeds(), self.spec.max_batch_diff)
        if not self.spec.balance or len(members) == 1:
            return counts
        # A rank that is not timed yet may be far slower than the rest, who would all wait out its window.
        return [
            count if progress.times_s.get(rank) else min(count, _STEPS_TO_TIME)
            for rank, count in zip(members, counts, strict=True)
        ]

    def work(self, window: Window, goes_on: Callable[[], bool] = lambda: True) -> Iterator[Batch]:
        """Train on the window's batches. A stop request ends it early, so the checkpoint need not wait."""
        while window.batches and goes_on() and not self.group.client.stopping:
            self.group.view.check()
            if lead := self.spec.max_batch_diff:
                self._wait_for_peers(
                    [window.number, window.steps_taken], [window.number, window.steps_taken + 1 - lead]
                )
            positions, schedule_step = window.batches.popleft()
            self.replica.schedule(schedule_step)
            yield from self.train_on(positions)
            window.steps_taken += 1
            step_s = self.computing.take()
            self.report.compute_s += step_s
            if self.is_warm() and 2 * len(positions) > self.spec.batch_size:
                whole_step_s = step_s * self.spec.batch_size / len(positions)
                self.report.times_s = balancer.recent(self.report.times_s, [whole_step_s])

    def finish(self, window: Window) -> Iterator[Batch]:
        yield from self.work(window)
        if self.spec.max_batch_diff:
            self._wait_for_peers([window.number + 1, 0], [0, 0])

    def _wait_for_peers(self, reached: list[int], needs: list[int]) -> None:
        """Wait until every rank has got as far as `needs`. Both are a window and the steps taken in it."""
        self.group.request("pace", reached=reached, needs=needs if needs[1] > 0 else [0, 0])

    def commit(self, reports: list[Report]) -> None:
        """Commit the window's samples, and tune the next window."""
        progress = self.progress
        progress.tracker.commit(span for report in reports for span in report.ranges)
        progress.version += 1
        progress.record_times({report.rank: report.times_s for report in reports})
        if divergences := [report.divergence for report in reports if report.divergence is not None]:
            progress.tuning = balancer.with_divergence(
                progress.tuning, max(divergences), self.divergence_limit
            )
        slowest_s = max((fmean(times) for times in progress.times_s.values() if times), default=0)
        average_s = min((report.average_s for report in reports if report.average_s is not None), default=0)
        progress.tuning = balancer.retuned(
            progress.tuning, slowest_s, average_s, reports[0].lr, self.spec.max_anchor
        )
