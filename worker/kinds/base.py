"""The interface that each kind of job implements on a worker."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.spec import JobSpec
from gpufleet.wire import Order
from worker.host.accounts import Account
from worker.launch.staging import Fetch
from worker.supervisor.folder import LaunchFolder


@dataclass(frozen=True)
class StagedLaunch:
    """A launch whose code, inputs and checkpoint are in its folder."""

    order: Order
    spec: JobSpec
    folder: LaunchFolder
    base_folder: LaunchFolder | None
    """The folder of the base launch that this one is attached to."""
    account: Account | None
    fetch: Fetch
    add_notice: Callable[[str, str], None]
    port: int | None = None

    def write_job_file(self) -> Path:
        path = self.folder.data / "job.json"
        path.write_text(json.dumps(self.spec.to_json()))
        return path


class Kind(ABC):
    needs_trainer = False
    """Whether the job's environment must hold gpufleet's trainer."""
    runs_own_program = False
    """Whether that is the user's, so that its metrics are to be found, and its Python gets `injected`."""
    writes_data = False
    """Whether its program writes working files in the launch's `data`, which are not to be kept."""
    is_timed = True
    """Whether the supervisor enforces the job's time and silence limits."""
    is_measured = True
    """Whether the supervisor samples the job's RAM and CPU use."""
    is_used_by_hand = False
    """Whether it gets a virtual environment of its own, so that a `pip install` reaches no other job."""
    has_port = False
    """Whether it is given a free $PORT, and is watched until it listens there."""

    def terminal_program(self, spec: JobSpec, order: Order) -> list[str] | None:
        """Return what runs in its terminal, if the job ends with that. An empty list means a shell."""
        return None

    @abstractmethod
    def prepare(self, launch: StagedLaunch) -> list[str]:
        """Write the files that the launch's program reads, and return its command line."""


def trainer_command(module: str, *arguments: object) -> list[str]:
    """Return the command line that runs one of the trainer's programs."""
    # -P keeps a trainer.py in the job's own folder from standing in for ours.
    return [sys.executable, "-P", "-m", f"trainer.{module}", *map(str, arguments)]
