"""A job's place in the trainer: how it is told things, and how it asks to stop."""

import json
import threading
from abc import ABC, abstractmethod

from gpufleet.trainer_config import TrainerConfig

STOPPED = 143
PRINT_EVERY_S = 2.0


class Stopped(Exception):
    """The job asked to stop before its first step."""


class JobHandle(ABC):
    def __init__(self, ticket: TrainerConfig) -> None:
        self.ticket = ticket
        self.stop = threading.Event()
        self.is_gone = False
        """Its process has ended, so a checkpoint would come too late."""

    @abstractmethod
    def say(self, text: str) -> None:
        """Add a line to the job's own log."""

    @abstractmethod
    def leave(self, exit_code: int) -> None:
        """The trainer has done with the job, and won't touch its files again."""

    def take(self) -> bool:
        """The trainer is about to use the job's files. False if the job has gone meanwhile."""
        return not self.stop.is_set()

    def put_back(self) -> None:  # noqa: B027 (a local job has nothing to undo)
        """Undo `take`, for a job that must now wait for the base to load."""

    def report(self, *points: dict[str, float]) -> None:
        if self.ticket.metrics:
            with self.ticket.metrics.open("a") as file:
                file.writelines(json.dumps(point) + "\n" for point in points)


class LocalHandle(JobHandle):
    """A job of a trainer that runs alone."""

    def __init__(self, ticket: TrainerConfig, prefix: str = "") -> None:
        super().__init__(ticket)
        self._prefix = prefix
        self.exit_code: int | None = None

    def say(self, text: str) -> None:
        print(f"{self._prefix}{text}", flush=True)

    def leave(self, exit_code: int) -> None:
        self.exit_code = exit_code
