"""Finding out whether this worker may put jobs in cgroups, and where."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufleet.cgroupfs import own_group
from worker.supervisor.cgroups import Cgroup

# Under v2 a group that hands out controllers may hold no process, so the worker sits in this leaf.
WORKER_LEAF = "gpufleet-worker"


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
        if memory.folder.name != WORKER_LEAF:
            return None
        parents = Parents(2, memory.folder.parent, memory.folder.parent)
    trial = Cgroup(**parents.child(f"trial-{os.getpid()}"))
    try:
        if parents.version == 2:
            (parents.memory / "cgroup.subtree_control").write_text("+memory +cpu")
        trial.create(cpus=0.1, ram_mb=64)
    except OSError:
        return None
    finally:
        trial.remove()
    return parents


def describe(parents: Parents | None) -> str:
    return f"cgroup v{parents.version}" if parents else "watching"
