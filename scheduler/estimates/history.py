"""Run-time estimates from earlier runs, weighted by how alike and how recent they are."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..explain.format import count
from ..model import Estimate, JobId
from ..node_arrays import Flags, Floats
from .commands import command_head
from .progress import remaining_from_progress
from .records import Progress, Run, Work
from .survival import Survival

_MOST_ENDED, _MOST_RUNNING, _MOST_OF_FLEET = 200, 100, 100

# A run's weight is 1 / its rank by recency among runs as alike as it is, times these where they apply.
_OTHER_SHAPE = 0.12
_OTHER_ARGUMENTS = 0.3
_OTHER_COMMAND = 0.01
_OTHER_USER = 0.001
_DECAY = 0.2

# p90 is widened, in logs, for having few runs to go on, and for the share of runs that did not show their
# full length: those that failed, and those still going.
_FEW_RUNS_MARGIN, _FAILED_MARGIN, _RUNNING_MARGIN, _BASE_MARGIN = 0.7, 0.4, 0.3, -0.15
# A job that is slightly late is still likely to end soon, so each run also counts a little as a slower one.
_LATE_FACTOR, _LATE_WEIGHT = 1.2, 0.15
_CLIPPED_SHARE = 0.05
_SHORTEST_S = 0.5

_START, _SECONDS, _OPEN, _CLIPPED, _FAILED, _SPEED, _SIZE, _COMMAND, _USER, _SHAPE, _ARGUMENTS = range(11)


class _Sample(NamedTuple):
    """The runs that bear on one job, with their times as they would be for that job."""

    seconds: Floats
    weights: Floats
    table: Floats
    same_command: Flags
    same_user: Flags
    speed: float | None

    @property
    def ended(self) -> Flags:
        return np.asarray(self.table[_OPEN] + self.table[_CLIPPED] == 0)

    def only(self, kept: Flags) -> "_Sample":
        seconds, weights, table, same_command, same_user, speed = self
        return _Sample(
            seconds[kept], weights[kept], table[:, kept], same_command[kept], same_user[kept], speed
        )


class History:
    """Earlier runs, from which run times are estimated. Runs on simulated cards are kept apart."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self._table = np.zeros((_ARGUMENTS + 1, 256))
        self._row: dict[JobId, int] = {}
        self._pools: dict[object, list[int]] = defaultdict(list)
        self._pools_of: dict[int, list[list[int]]] = {}
        self._codes: dict[object, int] = {}
        for run in sorted(runs, key=lambda run: run.started_s):
            self.add(run)

    def add(self, run: Run) -> None:
        """Add a run, or replace the one with its id. Add runs in the order that they started."""
        row = self._row.setdefault(run.id, len(self._row))
        if row == self._table.shape[1]:
            self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
        traits = _traits(run.work)
        self._table[:, row] = (
            *(run.started_s, run.duration_s or 0, run.is_running, run.is_clipped),
            run.outcome in ("failed", "cancelled"),
            (run.speed or 0) if run.work.request.gpus and not run.simulated else 0,
            run.work.size or 0,
            *(self._codes.setdefault(trait, len(self._codes)) for trait in traits),
        )
        for pool in self._pools_of.get(row, ()):
            pool.remove(row)
        self._pools_of[row] = [self._pools[run.simulated, run.is_running, key] for key in (*traits[:2], None)]
        for pool in self._pools_of[row]:
            insort(pool, row)

    def discard(self, run_id: JobId) -> None:
        """Leave a run out of all estimates from now on, if it was added."""
        if (row := self._row.get(run_id)) is not None:
            for pool in self._pools_of.pop(row, ()):
                pool.remove(row)

    def estimate(
        self, work: Work, now: float, *, speed: float | None = None, simulated: bool = False
    ) -> Estimate | None:
        """Estimate the whole run time, or return None if nothing has finished yet.

        The estimate is for cards of `speed`; by default, those of the most alike run. Set `simulated` for a
        job that will run on simulated cards.
        """
        sample = self._sample(work, now, speed, simulated)
        if sample is None:
            return None
        curve = Survival(sample.seconds, sample.weights, sample.ended)
        p50_s, p90_s = _capped(curve.typical(), curve.high() * _margin(sample), work.time_limit_s)
        clipped = _is_clipped(sample)
        basis = _basis(work, sample) + "; some were cut short, so it may take longer" * clipped
        return Estimate(p50_s, p90_s, basis, clipped, sample.speed)

    def remaining(
        self,
        work: Work,
        elapsed_s: float,
        now: float,
        *,
        speed: float | None = None,
        simulated: bool = False,
        progress: Progress | None = None,
    ) -> Estimate | None:
        """Estimate the time left to a job that has run for `elapsed_s` on cards of this `speed`.

        Live progress comes first. Without it, only the runs that lasted at least this long count.
        """
        left = progress and remaining_from_progress(progress, elapsed_s)
        left = left or self._remaining_from_runs(work, max(elapsed_s, 0), now, speed, simulated)
        if left is None:
            return None
        limit_s = work.time_limit_s and max(work.time_limit_s - elapsed_s, 1)
        return Estimate(*_capped(left.p50_s, left.p90_s, limit_s), left.basis, left.clipped)

    def _remaining_from_runs(
        self, work: Work, elapsed_s: float, now: float, speed: float | None, simulated: bool
    ) -> Estimate | None:
        sample = self._sample(work, now, speed, simulated)
        if sample is None:
            return None
        seconds = np.concatenate([sample.seconds, sample.seconds * _LATE_FACTOR])
        weights = np.concatenate([sample.weights, sample.weights * sample.ended * _LATE_WEIGHT])
        ended = np.tile(sample.ended, 2)
        kept = (seconds > elapsed_s) & (weights > 0)
        longer = sample.only((sample.seconds * _LATE_FACTOR > elapsed_s) & (sample.table[_OPEN] == 0))
        if not kept.any() or not len(longer.seconds):
            basis = "it has outrun every earlier run, so a guess from how long it has run"
            return Estimate(max(elapsed_s, 1), max(4 * elapsed_s, 1), basis)
        curve = Survival(seconds[kept], weights[kept], ended[kept])
        p50_s = max(curve.median() - elapsed_s, 0.02 * elapsed_s, _SHORTEST_S)
        basis = f"{_basis(work, longer)}, counting only those that lasted about this long or longer"
        return Estimate(p50_s, curve.high() * _margin(longer) - elapsed_s, basis, _is_clipped(longer))

    def _sample(self, work: Work, now: float, speed: float | None, simulated: bool) -> _Sample | None:
        """Select and weigh the runs that bear on this work; None if no run has finished."""
        traits = _traits(work)
        kind = simulated and bool(self._pools.get((True, False, None)))
        rows = self._pools.get((kind, False, None), [])[-_MOST_OF_FLEET:]
        if not rows:
            return None
        for key in traits[:2]:
            rows += self._pools.get((kind, False, key), [])[-_MOST_ENDED:]
            rows += self._pools.get((kind, True, key), [])[-_MOST_RUNNING:]
        table = self._table[:, np.array(sorted(set(rows), reverse=True))]
        same = table[_COMMAND:] == np.array([[self._codes.get(trait, -1)] for trait in traits])
        seconds = np.where(table[_OPEN], now - table[_START], table[_SECONDS])
        weights = _weights(table, same, idle_s=np.maximum(now - table[_START] - seconds, 0))
        if work.size:
            sized = same[0] & (table[_SIZE] > 0)
            seconds[sized] *= work.size / table[_SIZE, sized]
        on_cards = table[_SPEED] > 0
        if work.request.gpus and not simulated and on_cards.any():
            speed = speed or float(table[_SPEED, (weights * on_cards).argmax()])
            seconds[on_cards] *= table[_SPEED, on_cards] / speed
        else:
            speed = None
        return _Sample(np.maximum(seconds, _SHORTEST_S), weights, table, same[0], same[1], speed)


def _traits(work: Work) -> tuple[object, object, object, object]:
    """Return what runs are compared by, in the order of the table's last four rows."""
    request, command = work.request, work.command
    return (
        ("command", work.project, command_head(command)),
        ("user", work.user),
        ("shape", request.nodes, request.gpus, request.cpus),
        ("arguments", work.name, command if isinstance(command, str) else tuple(command)),
    )


def _weights(table: Floats, same: Flags, idle_s: Floats) -> Floats:
    """Weigh runs, listed newest first, by likeness and recency."""
    command, user, shape, arguments = same
    identical = command & shape & arguments
    near = command | user
    rank = np.where(identical, identical.cumsum(), np.where(command, command.cumsum(), near.cumsum()))
    likeness = np.where(command, np.where(arguments, 1, _OTHER_ARGUMENTS), _OTHER_COMMAND)
    own = likeness / np.maximum(rank, 1) * (1 + idle_s / 3600) ** -_DECAY
    # Other people's runs say little one by one, so the newest of them count for hardly more than the rest.
    others = _OTHER_USER * np.arange(1, len(rank) + 1) ** -0.3
    return np.asarray(np.where(near, own, others) * np.where(shape, 1, _OTHER_SHAPE))


def _margin(sample: _Sample) -> float:
    """Return the factor by which p90 is widened."""
    shares = sample.weights / sample.weights.sum()
    cut_short = _FAILED_MARGIN * sample.table[_FAILED] + _RUNNING_MARGIN * sample.table[_OPEN]
    return math.exp(max(_BASE_MARGIN + _FEW_RUNS_MARGIN * math.sqrt(shares @ shares) + shares @ cut_short, 0))


def _is_clipped(sample: _Sample) -> bool:
    return bool(sample.weights @ sample.table[_CLIPPED] >= _CLIPPED_SHARE * sample.weights.sum())


def _capped(p50_s: float, p90_s: float, limit_s: float | None) -> tuple[float, float]:
    return min(p50_s, limit_s or math.inf), min(max(p50_s, p90_s), limit_s or math.inf)


def _basis(work: Work, sample: _Sample) -> str:
    over = sample.table[_OPEN] == 0
    head = command_head(work.command) or "this job"
    if runs := int(np.count_nonzero(over & sample.same_command)):
        return f"{count(runs, 'run')} of {head} in project {work.project}"
    if runs := int(np.count_nonzero(over & sample.same_user)):
        return f"{count(runs, 'run')} of other commands by {work.user or 'this user'}"
    return f"{count(int(np.count_nonzero(over)), 'recent run')} across the fleet"
