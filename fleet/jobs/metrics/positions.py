"""Where a point lies along a chart, when a job's steps start again with each epoch or are left out.

metrics.js does the same for a job's own page.
"""

from dataclasses import dataclass


@dataclass
class Run:
    """What all of a job's points share."""

    restarts: int = 0
    offset: float = 0
    position: float = 0


@dataclass
class Line:
    """The points of a job that have the same keys."""

    run: Run
    restarts: int = 0
    offset: float = 0
    position: float = 0
    first: float | None = None
    step: float = 0
    stride: float = 1
    epoch: float = 0

    def place(self, step: float | None, epoch: float = 0) -> float:
        """Return the next point's position. A step that falls back part of the way is a return to a save."""
        run = self.run
        if step is None:
            self.position = max(run.position, self.position + 1)
            return self.position
        if self.first is None:
            self.first, self.restarts, self.offset = step, run.restarts, run.offset
        elif step > self.step:
            self.stride = step - self.step
        elif epoch > self.epoch or (
            self.restarts < run.restarts if step == self.step else step <= self.first
        ):
            self.restarts = max(self.restarts + 1, run.restarts)
            if self.restarts > run.restarts:
                run.restarts, run.offset = self.restarts, self.position + (0 if step else self.stride)
            self.offset = run.offset
        self.step, self.epoch = step, epoch
        self.position = run.position = self.offset + step
        return self.position
