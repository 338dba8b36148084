"""The training loop for any number of adapters over one base."""

import contextlib
import math
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from ..errors import format_error
from . import microbatches, pass_cost
from .adapter_state import AdapterState
from .base import Base
from .early_stopping import EarlyStopping
from .job_handles import STOPPED, JobHandle, Stopped
from .lora import Lora
from .memory_tracker import MemoryTracker
from .objectives import FIGURES, Row
from .offload.planned_budget import budget_for
from .out_of_memory import is_out_of_memory
from .references import References
from .routing import CantFuse
from .scoring import Scorer

Figures = dict[str, float]


class _RetrySmaller(Exception):
    """A pass ran out of memory. The token budget has shrunk, so the same rows may now fit."""


class Engine:
    def __init__(
        self, base: Base, schedule: str, limit_mb: int | None = None, scorer: Scorer | None = None
    ) -> None:
        self._base, self._schedule, self._scorer = base, schedule, scorer or Scorer(base)
        self._budget = budget_for(base, limit_mb)
        self._early_stopping = EarlyStopping()
        self._references = References(self._scorer)
        self.adapters: list[AdapterState] = []
        self._admitted = 0
        self.exit_code = 0
        """That of the last job to leave."""

    def run(self, incoming: queue.Queue[JobHandle | None]) -> None:
        """Train the jobs as they arrive. After a None, return once none is left."""
        is_open = True
        while is_open or self.adapters:
            while is_open and not (self.adapters and incoming.empty()):
                handle = incoming.get()
                is_open = handle is not None
                if handle:
                    self.admit(handle)
            self.turn()

    def admit(self, handle: JobHandle) -> None:
        try:
            if not handle.take():
                raise Stopped
            adapter = AdapterState(handle, self._base)
            if not self._admitted:
                pass_cost.settle(self._base, self._scorer, adapter.lora)
            self.adapters.append(adapter)
        except Stopped:
            return self._dismiss(handle, STOPPED)
        except Exception as error:
            handle.say(format_error(error))
            return self._dismiss(handle, 1)
        self._admitted += 1
        return self._budget.forget(self.adapters)

    def turn(self) -> None:
        """Step each adapter that is due, then validate, stop early, finish and checkpoint as needed."""
        self._remove_stopped()
        self._train(self._next_to_train())
        due = [adapter for adapter in self.adapters if adapter.validation_is_due]
        for group in self._groups(due):
            for adapter, figures in self._score(group, AdapterState.validation_rows, train=False).items():
                with self._isolating_errors(adapter):
                    adapter.validated(**figures)
        for adapter, why_it_stops in list(self._early_stopping.verdicts(self.adapters)):
            adapter.progress.waiting_at = None
            if why_it_stops:
                self._finish(adapter, why_it_stops)
        for adapter in list(self.adapters):
            if adapter.progress.step == adapter.total_steps:
                self._finish(adapter)
            else:
                with self._isolating_errors(adapter):
                    adapter.checkpoint_if_due()

    @property
    def _fuses(self) -> bool:
        return self._schedule in ("auto", "fused") and self._budget.can_fuse

    def _next_to_train(self) -> list[AdapterState]:
        ready = [
            adapter
            for adapter in self.adapters
            if adapter.progress.waiting_at is None
            and adapter.progress.step < adapter.total_steps
            and not adapter.validation_is_due
        ]
        if self._fuses or not ready:
            return ready
        if self._schedule == "priority":
            return [min(ready, key=lambda one: (-(one.progress.val_loss or math.inf), one.progress.step))]
        self.adapters.remove(ready[0])
        self.adapters.append(ready[0])
        return ready[:1]

    def _groups(self, adapters: Sequence[AdapterState]) -> list[list[AdapterState]]:
        """Split adapters into groups that can share passes."""
        fused = [adapter for adapter in adapters if self._fuses and adapter.lora.can_fuse]
        return [fused, *([adapter] for adapter in adapters if adapter not in fused)]

    def _train(self, adapters: Sequence[AdapterState]) -> None:
        for group in self._groups(adapters):
            for adapter, figures in self._score(group, AdapterState.training_rows, train=True).items():
                with self._isolating_errors(adapter):
                    adapter.update(**figures)

    def _score(
        self, adapters: Sequence[AdapterState], rows_of: Callable[[AdapterState], list[Row]], train: bool
    ) -> dict[AdapterState, Figures]:
        """Return the figures of each adapter that survives. After a shared pass fails, run each alone."""
        while adapters := [adapter for adapter in adapters if adapter in self.adapters]:
            for adapter in adapters:
                adapter.lora.zero_grad()
            try:
                return self._in_passes(
                    adapters, [row for adapter in adapters for row in rows_of(adapter)], train
                )
            except _RetrySmaller:
                continue
            except Exception as error:
                if len(adapters) == 1:
                    self._fail(adapters[0], error)
                self._budget.can_fuse &= not isinstance(error, CantFuse)
            alone = (self._score([adapter], rows_of, train) for adapter in adapters)
            return {adapter: figures for scores in alone for adapter, figures in scores.items()}
        return {}

    def _in_passes(
        self, adapters: Sequence[AdapterState], rows: list[Row], train: bool
    ) -> dict[AdapterState, Figures]:
        sums: dict[Lora, list[torch.Tensor]] = defaultdict(list)
        while rows:
            measuring = train and len(adapters) > 1 and self._budget.needs_measuring
            most = self._budget.tokens(adapters)
            lengths, heights = [row.length for row in rows], [len(row.sides) for row in rows]
            planned = microbatches.cut(lengths, most, self._budget.pass_cost, heights, self._base.ranks)
            # After the pass that is measured, the rest may be cut more generously.
            later = [rows[at] for part in planned[1:] for at in part] if measuring else []
            for part in planned[:1] if measuring else planned:
                staying = {adapter.lora for adapter in self.adapters}
                if batch := [rows[at] for at in part if rows[at].lora in staying]:
                    for lora, figures in self._one_pass(batch, train, measuring).items():
                        sums[lora].append(figures)
                self._remove_stopped()
            rows = later
        return {
            one: dict(zip(FIGURES, torch.stack(sums[one.lora]).sum(dim=0).tolist(), strict=False))
            for one in adapters
            if one in self.adapters
        }

    def _one_pass(self, rows: list[Row], train: bool, measuring: bool) -> dict[Lora, torch.Tensor]:
        tokens, tracker = sum(len(row.sides) for row in rows) * rows[0].length, MemoryTracker()
        try:
            rows = self._references.fill_in(rows)
            with tracker if measuring else contextlib.nullcontext():
                figures = self._scorer.score(rows, train)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and self._budget.can_shrink(len(rows))):
                raise
        else:
            if measuring:
                self._budget.learn(tracker.peak, tokens)
            return figures
        self._budget.shrink(tokens)
        raise _RetrySmaller

    def _remove_stopped(self) -> None:
        for adapter in [adapter for adapter in self.adapters if adapter.handle.stop.is_set()]:
            with self._isolating_errors(adapter):
                if adapter.progress.step and not adapter.handle.is_gone:
                    adapter.checkpoint()
                    adapter.handle.say(f"Stopped after step {adapter.progress.step}, with a checkpoint")
                self._remove(adapter, STOPPED)

    def _finish(self, adapter: AdapterState, why_early: str = "") -> None:
        with self._isolating_errors(adapter):
            if why_early:
                adapter.handle.say(why_early)
            adapter.save({"shared_with": self._admitted - 1, **self._budget.measured()})
            self._remove(adapter, 0)

    @contextlib.contextmanager
    def _isolating_errors(self, adapter: AdapterState) -> Iterator[None]:
        """Fail only this adapter if the block raises."""
        try:
            yield
        except Exception as error:
            self._fail(adapter, error)

    def _fail(self, adapter: AdapterState, error: Exception) -> None:
        adapter.handle.say(format_error(error))
        self._remove(adapter, 1)

    def _remove(self, adapter: AdapterState, exit_code: int) -> None:
        self.adapters.remove(adapter)
        self._dismiss(adapter.handle, exit_code)

    def _dismiss(self, handle: JobHandle, exit_code: int) -> None:
        self.exit_code = exit_code
        handle.leave(exit_code)
