"""Finding out whether this worker may put jobs in cgroups, and where."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufleet.cgroupfs import own_group
from worker.supervisor.cgroups import Cgroup

# The unit NAME.service starts NAME-jobs.service, whose idle process keeps a delegated group open for jobs.
JOBS_SUFFIX = "-jobs"
# Under v2 a group that hands out controllers may hold no process, so that process is moved to this leaf.
_IDLE_LEAF = "idle"
# Release 0.1.0's unit has systemd 254 or later start the worker in this leaf of the unit's own group.
_WORKER_LEAF = "gpufleet-worker"


@dataclass(frozen=True)
class Parents:
    version: int
    memory: Path
    cpu: Path

    def child(self, name: str) -> dict[str, Any]:
        """Return the arguments of the `Cgroup` for one launch."""
        folders = {key: str(getattr(self, key) / f"gpufleet-{name}") for key in ("memory", "cpu")}
        return {"version": self.version, **folders}


def find_parents(root: Path = Path("/")) -> Parents | None:
    """Find where jobs' cgroups can be made, by making one. Return None if limits need watching instead."""
    memory, cpu = own_group("memory", root), own_group("cpu", root)
    if memory is None or cpu is None or memory.version != cpu.version:
        return None
    parents = Parents(memory.version, memory.folder, cpu.folder)
    if memory.version == 2:
        # Only a group that was delegated to us is ours to divide.
        if (delegated := _delegated_to(memory.folder)) is None:
            return None
        parents = Parents(2, delegated, delegated)
    trial = Cgroup(**parents.child(f"trial-{os.getpid()}"))
    try:
        if parents.version == 2:
            _hand_out_controllers(parents.memory, memory.folder)
        trial.create(cpus=0.1, ram_mb=64)
    except OSError:
        return None
    finally:
        trial.remove()
    return parents


def _delegated_to(own: Path) -> Path | None:
    if own.name == _WORKER_LEAF:
        return own.parent
    jobs = own.parent / f"{own.stem}{JOBS_SUFFIX}.service"
    return jobs if own.suffix == ".service" and jobs.is_dir() else None


def _hand_out_controllers(group: Path, own: Path) -> None:
    """Let a v2 group's children have limits. Raise OSError if we may not, or may not move jobs there."""
    # The kernel lets a process move if it may write this file of the group that holds both ends.
    os.close(os.open(Path(os.path.commonpath([group, own]), "cgroup.procs"), os.O_WRONLY))
    for pid in (group / "cgroup.procs").read_text().split():
        (group / _IDLE_LEAF).mkdir(exist_ok=True)
        (group / _IDLE_LEAF / "cgroup.procs").write_text(pid)
    (group / "cgroup.subtree_control").write_text("+memory +cpu")


def describe(parents: Parents | None) -> str:
    return f"cgroup v{parents.version}" if parents else "watching"
