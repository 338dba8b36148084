"""The trainer's handle on a job: its config, log, metrics, stop request and exit code."""

import json
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpufleet.trainer_config import TrainerConfig

if TYPE_CHECKING:
    from .data import Data

STOPPED = 143
PRINT_EVERY_S = 2.0


class Stopped(Exception):
    """The job asked to stop before its first step."""


class JobHandle(ABC):
    def __init__(self, config: TrainerConfig) -> None:
        self.config = config
        self.stop = threading.Event()
        self.is_gone = False
        """Whether the job's process has ended, so that a checkpoint would come too late."""
        self.data: Data | None = None
        """The job's data, if it was tokenised while the job waited."""

    @abstractmethod
    def say(self, text: str) -> None:
        """Add a line to the job's own log."""

    @abstractmethod
    def leave(self, exit_code: int) -> None:
        """End the job with this exit code. The trainer won't touch its files again."""

    def take(self) -> bool:
        """Mark the job's files as in use. Return False if the job has stopped meanwhile."""
        return not self.stop.is_set()

    def put_back(self) -> None:  # noqa: B027 (a local job has nothing to undo)
        """Undo `take`, for a job that must now wait for the base to load."""

    def report(self, *points: dict[str, float]) -> None:
        if self.config.metrics:
            with self.config.metrics.open("a") as file:
                file.writelines(json.dumps(point) + "\n" for point in points)


def queued(handles: Iterable[JobHandle]) -> "queue.Queue[JobHandle | None]":
    """Return a queue for an engine that is to train these jobs and no others."""
    incoming: queue.Queue[JobHandle | None] = queue.Queue()
    for handle in (*handles, None):
        incoming.put(handle)
    return incoming


class LocalHandle(JobHandle):
    """A job that runs in this process and logs to stdout."""

    def __init__(self, config: TrainerConfig, prefix: str = "") -> None:
        super().__init__(config)
        self._prefix = prefix
        self.exit_code: int | None = None

    def say(self, text: str) -> None:
        print(f"{self._prefix}{text}", flush=True)

    def leave(self, exit_code: int) -> None:
        self.exit_code = exit_code
