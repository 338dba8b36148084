"""`sync`: every step trains on one global batch, split by speed, and equals one process's step on it."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from ..balancer import apportion
from ..net.group import Group
from ..sample_tracker import as_ranges
from ..timing import Report
from .base import Batch, Policy, Round, share_reports
from .gradients import Gradients

# Ranks compare speeds at a boundary. This is often enough to follow them, and too seldom to cost anything.
ROUND_S = 0.5
_MAX_ROUND_STEPS = 64
_STEPS_READ_AHEAD = 2


class Sync(Policy):
    _gradients: Gradients | None = None

    @property
    def gradients(self) -> Gradients:
        assert self._gradients is not None
        return self._gradients

    def join(self, group: Group) -> None:
        super().join(group)
        self.close()
        # New buffers, because an abandoned exchange may yet write to the old ones.
        self._gradients = Gradients(self.replica, self._send)
        self._round_steps = 1

    def close(self) -> None:
        if self._gradients:
            self._gradients.close()

    def round(self) -> Round:
        progress, size = self.progress, self.progress.global_batch
        steps = self._round_steps
        if every := self.spec.eval_every:
            steps = min(steps, every - progress.step % every)
        upcoming = progress.tracker.peek((steps + _STEPS_READ_AHEAD) * size)
        shares = [self._share_of(upcoming[start : start + size]) for start in range(0, len(upcoming), size)]
        self.loader.expect(progress.epoch, (position for share in shares for position in share))
        for share in shares[:steps]:
            yield from self._step(share, progress.tracker.lend(size))
        reports = share_reports(self.group, self._timed_report())
        self.settle_buffers(reports)
        progress.record_times({report.rank: report.times_s for report in reports})
        step_s = (reports[0].compute_s + sum(reports[0].waits_s)) / len(reports[0].waits_s)
        self._round_steps = max(1, min(round(ROUND_S / step_s), 2 * self._round_steps, _MAX_ROUND_STEPS))
        return reports

    def rehearse(self, updates: bool) -> Iterator[Batch]:
        self.gradients.begin()
        self._last_pass = False
        yield from super().rehearse(updates)

    def backward(self, loss: Tensor, weight: float) -> None:
        self.gradients.backward(loss, weight, self._last_pass)

    def _share_of(self, positions: list[int]) -> list[int]:
        # BatchNorm refuses a batch of one.
        least = min(2, self.spec.batch_size)
        shares = apportion(len(positions), self.speeds(), least)
        start = sum(shares[: self.group.index])
        return positions[start : start + shares[self.group.index]]

    def _timed_report(self) -> Report:
        report = self.take_report()
        if report.samples and self.is_warm():
            report.times_s = [report.compute_s / report.samples]
        return report

    def _step(self, share: list[int], global_batch: list[int]) -> Iterator[Batch]:
        self.group.view.check()
        with self.computing.running():
            self.replica.schedule(self.progress.step)
            self.gradients.begin()
            self._in_flight: list[tuple[int, Future[Tensor | None]]] = []
            # A fast rank's share may be more than its memory holds at once.
            passes = -(-len(share) // (self.spec.max_batch_size or 2 * self.spec.batch_size))
            for number in range(passes):
                self._last_pass = number == passes - 1
                yield self.batch(share[number::passes])
            self.gradients.flush()
        passes_s = self.computing.seconds
        self._update()
        self.speedometer.add(len(share), passes_s, self.computing.seconds - passes_s)
        self.progress.tracker.commit(as_ranges(global_batch))
        self.progress.version += 1
        self.report.steps += bool(share)
        self.report.compute_s += self.computing.take()
        self.report.waits_s.append(self.waiting.take())

    def _send(self, start: int, end: int) -> None:
        group, flat = self.group, self.gradients.flat
        if self.feedback.error is None:
            bucket = flat[start:] if end == self.replica.length else flat[start:end]
            future = group.submit(partial(_sum_in_place, group, bucket))
        else:
            if not self._in_flight:
                weight = torch.tensor([self.gradients.weight], device=flat.device)
                self._total_weight = group.submit(partial(group.sum_exactly, weight))
            future = group.submit(partial(self._compress, group, flat[start:end], start, self._total_weight))
        self._in_flight.append((start, future))

    def _compress(self, group: Group, bucket: Tensor, start: int, weight: Future[Tensor]) -> Tensor | None:
        # Scaled first: an error kept in units of the sum would be blown up by a short last batch.
        payload, left_out = self.feedback.encode(bucket / (float(weight.result()) or 1), start)
        bucket.copy_(group.sum(payload, self.spec.compression, len(bucket)))
        return left_out

    def _update(self) -> None:
        with self.waiting.running():
            left_out = [(start, self.group.view.wait(future)) for start, future in self._in_flight]
        with self.computing.running():
            used = None
            if self.feedback.error is None:
                weight, *used = self.gradients.flat[self.replica.length :].tolist()
                self.gradients.flat.div_(weight or 1)
            for start, values in left_out:
                self.feedback.commit(values, start)
            self.gradients.install(used)
            self.replica.descend()


def _sum_in_place(group: Group, bucket: Tensor) -> Tensor | None:
    """Sum a bucket over the ranks in place. Return None, as no compression error is left."""
    total = group.sum_exactly(bucket)
    if total.data_ptr() != bucket.data_ptr():
        bucket.copy_(total)
    return None
