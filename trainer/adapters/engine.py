"""The training loop for any number of adapters over one base."""

import contextlib
import math
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from ..errors import last_words
from . import microbatches
from .adapter_state import Member
from .base import Base
from .early_stopping import EarlyStopping
from .job_handles import STOPPED, JobHandle, Stopped
from .lora import CantFuse, Lora
from .memory_tracker import Tracker
from .objectives import FIGURES, Row
from .references import References
from .scoring import Scorer
from .token_budget import Room

Figures = dict[str, float]


class _Again(Exception):
    """The pass was too much. The room has shrunk, so the same rows may now go through."""


class Engine:
    def __init__(self, base: Base, schedule: str, limit_mb: int | None = None) -> None:
        self._base, self._schedule = base, schedule
        self._scorer, self._room, self._early_stopping = Scorer(base), Room(base, limit_mb), EarlyStopping()
        self._references = References(self._scorer)
        self.members: list[Member] = []
        self._admitted = 0

    def run(self, arpeer_losses: queue.Queue[JobHandle | None]) -> None:
        """Train the jobs as they arrive. After a None, return once none is left."""
        is_open = True
        while is_open or self.members:
            while is_open and not (self.members and arpeer_losses.empty()):
                handle = arpeer_losses.get()
                is_open = handle is not None
                if handle:
                    self.admit(handle)
            self.turn()

    def admit(self, handle: JobHandle) -> None:
        try:
            if not handle.take():
                raise Stopped
            self.members.append(Member(handle, self._base))
        except Stopped:
            return handle.leave(STOPPED)
        except Exception as error:
            handle.say(last_words(error))
            return handle.leave(1)
        self._admitted += 1
        return self._room.forget()

    def turn(self) -> None:
        """One step of each adapter whose turn it is, and all that follows from it."""
        self._let_go()
        self._train(self._whose_turn())
        due = [member for member in self.members if member.validation_is_due]
        for group in self._groups(due):
            for member, figures in self._score(group, Member.validation_rows, train=False).items():
                with self._guarding(member):
                    member.validated(**figures)
        for member, why_it_stops in list(self._early_stopping.verdicts(self.members)):
            member.progress.waiting_at = None
            if why_it_stops:
                self._finish(member, why_it_stops)
        for member in list(self.members):
            if member.progress.step == member.total_steps:
                self._finish(member)
            else:
                with self._guarding(member):
                    member.checkpoint_if_due()

    @property
    def _fuses(self) -> bool:
        return self._schedule in ("auto", "fused") and self._room.can_fuse

    def _whose_turn(self) -> list[Member]:
        ready = [
            member
            for member in self.members
            if member.progress.waiting_at is None
            and member.progress.step < member.total_steps
            and not member.validation_is_due
        ]
        if self._fuses or not ready:
            return ready
        if self._schedule == "priority":
            return [min(ready, key=lambda one: (-(one.progress.val_loss or math.inf), one.progress.step))]
        self.members.remove(ready[0])
        self.members.append(ready[0])
        return ready[:1]

    def _groups(self, members: Sequence[Member]) -> list[list[Member]]:
        """Part members into those that can share passes."""
        fused = [member for member in members if self._fuses and member.lora.can_fuse]
        return [fused, *([member] for member in members if member not in fused)]

    def _train(self, members: Sequence[Member]) -> None:
        for group in self._groups(members):
            for member, figures in self._score(group, Member.training_rows, train=True).items():
                with self._guarding(member):
                    member.update(**figures)

    def _score(
        self, members: Sequence[Member], rows_of: Callable[[Member], list[Row]], train: bool
    ) -> dict[Member, Figures]:
        """The figures of each that is still here afterwards. A failure is laid at one adapter's door."""
        while members := [member for member in members if member in self.members]:
            for member in members:
                member.lora.zero_grad()
            try:
                return self._in_passes(members, [row for member in members for row in rows_of(member)], train)
            except _Again:
                continue
            except Exception as error:
                if len(members) == 1:
                    self._fail(members[0], error)
                self._room.can_fuse &= not isinstance(error, CantFuse)
            alone = (self._score([member], rows_of, train) for member in members)
            return {member: figures for scores in alone for member, figures in scores.items()}
        return {}

    def _in_passes(self, members: Sequence[Member], rows: list[Row], train: bool) -> dict[Member, Figures]:
        sums: dict[Lora, list[torch.Tensor]] = defaultdict(list)
        while rows:
            measuring = train and len(members) > 1 and self._room.bytes_per_token is None
            most = self._room.tokens([member.batch_tokens for member in members])
            lengths, heights = [row.length for row in rows], [len(row.sides) for row in rows]
            planned = microbatches.cut(lengths, most, self._base.pass_cost, heights)
            # After the pass that is measured, the rest may be cut more generously.
            later = [rows[at] for part in planned[1:] for at in part] if measuring else []
            for part in planned[:1] if measuring else planned:
                staying = {member.lora for member in self.members}
                if batch := [rows[at] for at in part if rows[at].lora in staying]:
                    for lora, figures in self._one_pass(batch, train, measuring).items():
                        sums[lora].append(figures)
                self._let_go()
            rows = later
        return {
            one: dict(zip(FIGURES, torch.stack(sums[one.lora]).sum(dim=0).tolist(), strict=False))
            for one in members
            if one in self.members
        }

    def _one_pass(self, rows: list[Row], train: bool, measuring: bool) -> dict[Lora, torch.Tensor]:
        tokens, tracker = sum(len(row.sides) for row in rows) * rows[0].length, Tracker()
        try:
            rows = self._references.fill_in(rows)
            with tracker if measuring else contextlib.nullcontext():
                figures = self._scorer.score(rows, train)
        except torch.OutOfMemoryError:
            if len(rows) == 1:
                raise
        else:
            if measuring:
                self._room.learn(tracker.peak, tokens)
            return figures
        self._room.shrink(tokens)
        raise _Again

    def _let_go(self) -> None:
        for member in [member for member in self.members if member.handle.stop.is_set()]:
            with self._guarding(member):
                if member.progress.step and not member.handle.is_gone:
                    member.checkpoint()
                    member.handle.say(f"Stopped after step {member.progress.step}, with a checkpoint")
                self._part_with(member, STOPPED)

    def _finish(self, member: Member, why_early: str = "") -> None:
        with self._guarding(member):
            if why_early:
                member.handle.say(why_early)
            member.save({"shared_with": self._admitted - 1, **self._room.measured()})
            self._part_with(member, 0)

    @contextlib.contextmanager
    def _guarding(self, member: Member) -> Iterator[None]:
        """Whatever goes wrong inside ends this adapter alone."""
        try:
            yield
        except Exception as error:
            self._fail(member, error)

    def _fail(self, member: Member, error: Exception) -> None:
        member.handle.say(last_words(error))
        self._part_with(member, 1)

    def _part_with(self, member: Member, exit_code: int) -> None:
        self.members.remove(member)
        member.handle.leave(exit_code)
