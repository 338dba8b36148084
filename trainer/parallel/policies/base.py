"""What the engine asks of a policy, and what all policies share."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpufleet.ddp_spec import DdpSpec

from ..compression import ErrorFeedback
from ..dataloader import BatchLoader
from ..net.group import Group
from ..progress import Progress
from ..replica import Replica
from ..sample_tracker import Range
from ..timing import Report, Speedometer, Stopwatch


@dataclass(frozen=True)
class Batch:
    data: Any
    samples: int


Round = Generator[Batch, None, list[Report]]


class Policy(ABC):
    group: Group
    report: Report
    has_own_optimizer = False
    """Whether each rank's optimizer sees only that rank's gradients, so that their states differ."""

    def __init__(
        self,
        spec: DdpSpec,
        replica: Replica,
        loader: BatchLoader,
        progress: Progress,
        stamp: Callable[[Report], None],
    ) -> None:
        """Set up the policy. `stamp` adds the engine's fields to a report that is about to be sent."""
        self.spec, self.replica, self.loader, self.progress, self._stamp = (
            spec,
            replica,
            loader,
            progress,
            stamp,
        )
        self.feedback = ErrorFeedback(spec, replica.length, replica.device)
        self.computing, self.waiting = Stopwatch(replica.device), Stopwatch(replica.device)
        self.speedometer = Speedometer()
        self._warm = self.has_joined = False

    @abstractmethod
    def round(self) -> Round:
        """Yield this rank's batches up to the next boundary, and return every rank's report of them.

        After each batch the engine calls `backward`. A change of group raises Regroup at any other point.
        """

    def succeed(self, before: "Policy") -> None:
        """Take over from another policy on the same rank."""
        self._warm, self.speedometer = before._warm, before.speedometer

    def rehearse(self, updates: bool) -> Iterator[Batch]:
        """Time a step that counts for nothing. Only a rank whose state will be replaced `updates` it."""
        report, self.report = self.report, Report(self.report.rank)
        buffers, watch = self.replica.copy_buffers(), Stopwatch(self.replica.device)
        samples = min(self.spec.batch_size, self.progress.samples)
        try:
            with watch.running():
                yield self.batch(range(samples))
            passes_s = watch.take()
            with watch.running():
                if updates:
                    self.replica.descend()
            self.speedometer.add(samples, passes_s, watch.take())
        finally:
            self.report = report
            self.replica.drop_gradients()
            for buffer, values in zip(self.replica.buffers, buffers, strict=True):
                buffer.detach().copy_(values)

    def speeds(self) -> list[float]:
        """Return each member's relative speed, which is 0 for one that is given no work."""
        return self.progress.speeds(self.group.members, self.group.view.workers)

    def backward(self, loss: Tensor, weight: float) -> None:
        loss.backward()

    def learn(self, loss: Tensor, weight: float, figures: dict[str, float]) -> None:
        # A batch with no tokens to predict has a mean of 0 / 0.
        if weight:
            self.backward(loss, weight)
            self.report.loss_sum += float(loss.detach()) * weight
            self.report.loss_weight += weight
            for name, mean in figures.items():
                self.report.figure_sums[name] = self.report.figure_sums.get(name, 0) + mean * weight
        self.group.client.activity.in_batch = False

    def join(self, group: Group) -> None:
        """Start over in a new group, whose members all hold the same committed model."""
        self.group, self.has_joined = group, True
        self.report = Report(group.rank)
        self.replica.drop_gradients()
        self.computing.take()
        self.waiting.take()

    def uncommitted(self) -> list[Range]:
        """Return the samples trained on but not committed, which this rank can bring into a new group."""
        return []

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        """Put the committed model in the replica for the block, without this rank's own steps since."""
        yield

    def state(self) -> dict[str, Any]:
        """Return what a rank needs besides the replica's state to carry on from the committed model."""
        return {}

    def load(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore what `state` returned, after the replica has been given the committed model."""

    def flush(self) -> None:  # noqa: B027
        """Commit what compression has held back. All ranks call this together, at a boundary."""

    def close(self) -> None:  # noqa: B027
        """Leave the model as a plain module that holds what was committed."""

    def batch(self, positions: Sequence[int]) -> Batch:
        self.group.client.activity.begin_batch("training")
        self.report.samples += len(positions)
        return Batch(self.loader.batch(self.progress.epoch, positions), len(positions))

    def is_warm(self) -> bool:
        """Return False on the first call only. A first step loads kernels and allocates, so is not timed."""
        warm, self._warm = self._warm, True
        return warm

    def take_report(self) -> Report:
        report, self.report = self.report, Report(self.group.rank)
        report.lr, report.error_norm = self.replica.lr, self.feedback.norm()
        report.changed_buffers = self.replica.changed_buffers()
        self._stamp(report)
        return report

    def settle_buffers(self, reports: list[Report]) -> None:
        if any(report.changed_buffers for report in reports):
            group, buffers = self.group, self.replica.buffers
            self.replica.agree_on_buffers(*group.run(lambda: average_buffers(group, reports, buffers)))


def share_reports(group: Group, report: Report) -> list[Report]:
    return [Report(**fields) for fields in group.gather(report.to_json())]


def average_buffers(
    group: Group, reports: list[Report], buffers: list[Tensor]
) -> tuple[list[int], Sequence[Tensor]]:
    """Average the changed buffers, such as BatchNorm's, equally over the ranks that stepped."""
    indices = sorted({index for report in reports for index in report.changed_buffers})
    stepped = [report.rank for report in reports if report.steps]
    if not indices or not stepped:
        return [], []
    mine = torch.cat([buffers[index].detach().flatten().float() for index in indices])
    total = group.sum_exactly(mine if group.rank in stepped else torch.zeros_like(mine))
    return indices, (total / len(stepped)).split([buffers[index].numel() for index in indices])
