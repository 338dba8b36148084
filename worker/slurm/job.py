"""A batch job's settings on one node, and the variables and file names that Slurm would give it."""

import getpass
import json
import os
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from gpufleet.errors import UserError
from worker.supervisor.folder import LaunchFolder

SETTINGS = "GPUFLEET_SLURM_SETTINGS"
ADDRESSES = "GPUFLEET_SLURM_ADDRESSES"
"""The variable that lists where each node's program listens, as JSON."""
Address = tuple[str, int]


@dataclass(frozen=True)
class Job:
    argv: list[str]
    slurm: dict[str, Any]
    """The job's `slurm` section."""
    launch: str
    shares_folder: bool
    job_id: int
    array_job_id: int
    attempt: int
    rank: int
    nodes: list[str]
    tasks: list[int]
    cpus: int
    gpus: int
    time_limit_s: float | None
    key: str
    first_node: Address

    @classmethod
    def load(cls, path: str | None = None) -> Self:
        if not (path := path or os.environ.get(SETTINGS)):
            raise UserError(f"it needs the variable {SETTINGS}, which the job starts with; don't clear it")
        return cls(**json.loads(Path(path).read_text()))

    @cached_property
    def folder(self) -> LaunchFolder:
        return LaunchFolder(Path(self.launch))

    def variables(self, root: Path) -> dict[str, str]:
        """Return what the script starts with on this node, besides the variables of any job."""
        listed, task = ",".join(self.nodes), self.slurm["array_task"]
        found: dict[str, object] = {
            **dict.fromkeys(("JOB_ID", "JOBID"), self.job_id),
            **dict.fromkeys(("JOB_NODELIST", "NODELIST"), listed),
            **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), len(self.nodes)),
            **dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS"), 0),
            "JOB_NAME": self.slurm["job_name"],
            "CLUSTER_NAME": "gpufleet",
            "JOB_USER": getpass.getuser(),
            "JOB_UID": os.getuid(),
            "JOB_GID": os.getgid(),
            "SUBMIT_DIR": root,
            "SUBMIT_HOST": socket.gethostname(),
            "CPUS_ON_NODE": self.cpus,
            "JOB_CPUS_PER_NODE": counted([self.cpus] * len(self.nodes)),
            "TASKS_PER_NODE": counted(self.tasks),
        }
        if not self.slurm["variables"].keys() & {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK"}:
            found["TASKS_PER_NODE"] = found["JOB_CPUS_PER_NODE"]
        if self.gpus:
            found |= {"GPUS_ON_NODE": self.gpus, "JOB_GPUS": os.environ.get("CUDA_VISIBLE_DEVICES", "")}
        if task is not None:
            found |= {"ARRAY_JOB_ID": self.array_job_id, "ARRAY_TASK_ID": task}
        if self.attempt > 1:
            found["RESTART_COUNT"] = self.attempt - 1
        named = {f"SLURM_{name}": str(value) for name, value in found.items()}
        return named | dict(self.slurm["variables"]) | {"SLURMD_NODENAME": self.nodes[self.rank]}

    def file_name(self, pattern: str, step: int | str = "batch", node: int = 0, task: int = 0) -> str:
        """Fill in a pattern such as `logs/%x-%A_%a.out`."""
        index = self.slurm["array_task"]
        known = {
            "%": "%",
            "A": self.array_job_id,
            "a": 4294967294 if index is None else index,
            "j": self.job_id,
            "J": f"{self.job_id}.{step}" if step != "batch" else self.job_id,
            "s": step,
            "t": task,
            "n": node,
            "N": self.nodes[node],
            "u": getpass.getuser(),
            "x": self.slurm["job_name"],
        }

        def filled(found: re.Match[str]) -> str:
            value = known[found[2]]
            return str(value).zfill(min(int(found[1] or 0), 10) * isinstance(value, int))

        return (
            pattern.replace("\\", "")
            if "\\" in pattern
            else re.sub("%([0-9]{0,9})([%AajJstnNux])", filled, pattern)
        )


def addresses(env: Mapping[str, str] = os.environ) -> list[Address]:
    return [(host, port) for host, port in json.loads(env[ADDRESSES])]


def counted(numbers: Iterable[int]) -> str:
    """Write numbers as Slurm does, such as `2(x3),1`."""
    runs = ((number, len(list(same))) for number, same in groupby(numbers))
    return ",".join(f"{number}(x{times})" if times > 1 else str(number) for number, times in runs)
