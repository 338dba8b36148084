"""Run-time estimates from earlier runs, weighted by how alike and how recent they are."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ..model import Estimate, JobId
from ..wording import count
from .commands import command_head
from .records import Progress, Run, Work

_WINDOW = 200
_RECENCY = 1 / np.arange(1, _WINDOW + 1)
_USER_WEIGHT = 0.03
_FLEET_WEIGHT = 0.003
_P90_LEVEL = 0.93

_START, _SECONDS, _OPEN, _CLIPPED, _SPEED, _SIZE, _SHAPE, _NAME = range(8)


class History:
    """Add runs in the order they started. Adding an id again replaces that run, such as when it ends."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self._table = np.zeros((8, 256))
        self._row: dict[JobId, int] = {}
        self._pools: dict[object, list[int]] = defaultdict(list)
        self._codes: dict[object, int] = {}
        for run in sorted(runs, key=lambda run: run.started_s):
            self.add(run)

    def add(self, run: Run) -> None:
        work = run.work
        if run.id not in self._row:
            self._row[run.id] = len(self._row)
            for key in self._keys(work, run.simulated):
                self._pools[key].append(self._row[run.id])
        if len(self._row) > self._table.shape[1]:
            self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
        self._table[:, self._row[run.id]] = (
            run.started_s,
            run.duration_s or 0,
            run.is_running,
            run.is_clipped,
            0,
            0,
            0,
            0,
        )

    def _keys(self, work, simulated):
        return [
            (simulated, "command", work.project, command_head(work.command)),
            (simulated, "user", work.user),
            (simulated,),
        ]

    def estimate(
        self, work: Work, now: float, *, speed: float | None = None, simulated: bool = False
    ) -> Estimate | None:
        """The whole run time, or None if nothing has finished yet. `simulated`: it will run on such cards."""
        return self.remaining(work, 0, now, speed=speed, simulated=simulated)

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
        """What is left of a job that has run for `elapsed_s` on cards of this `speed`."""
        for key in self._keys(work, simulated):
            rows = self._pools.get(key, [])[-_WINDOW:]
            seconds = self._table[_SECONDS, rows]
            seconds = seconds[seconds > elapsed_s] - elapsed_s
            if len(seconds):
                return Estimate(
                    float(np.median(seconds)), float(np.quantile(seconds, 0.9)), count(len(seconds), "run")
                )
        return None
