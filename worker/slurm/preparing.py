"""The worker's part: writing a batch job's script, settings and commands into its folder."""

import json
import math
import shlex
import sys
from pathlib import Path

from gpufleet.slurm.values import spread
from worker.kinds.base import StagedLaunch
from worker.slurm import shell_lines

_ONLY_FROM_OUTSIDE = "{0}: a job can't call {0}, as it holds no token. Chain jobs with --dependency."
_NO_MODULES = "gpufleet: '${0##*/} $*' has no effect, as this node has no environment modules."


def prepare(launch: StagedLaunch, script: str) -> list[str]:
    """Return the command line that runs the script on the job's first node, and its tasks on the others."""
    order, spec, folder = launch.order, launch.spec, launch.folder
    assert spec.slurm
    (commands := folder.data / "bin").mkdir()
    for name in ("batch", "srun", "scontrol"):
        place = folder.data if name == "batch" else commands
        _write(
            place / name, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -m worker.slurm {name} "$@"\n'
        )
    for name in ("sbatch", "salloc"):
        _write(
            commands / name, f"#!/bin/sh\necho {shlex.quote(_ONLY_FROM_OUTSIDE.format(name))} >&2; exit 1\n"
        )
    for name in ("module", "ml"):
        _write(commands / name, f'#!/bin/sh\necho "{_NO_MODULES}" >&2\n')
    script, argv = shell_lines.adapted(script, folder.data / "slurm_script")
    _write(folder.data / "slurm_script", script)
    settings = {
        "argv": [*argv, *spec.slurm.arguments],
        "slurm": spec.slurm.model_dump(),
        "launch": str(folder.path),
        "shares_folder": bool(spec.workdir),
        "job_id": order.job_id,
        "array_job_id": order.array_job_id or order.job_id,
        "attempt": order.attempt,
        "rank": order.rank,
        "nodes": order.node_names[: order.nodes],
        "tasks": spread(max(spec.slurm.tasks, order.nodes), order.nodes),
        "cpus": math.ceil(order.cpus),
        "gpus": len(order.cards),
        "time_limit_s": spec.time_limit,
        "key": order.key,
        "first_node": [order.master_address, order.master_port],
    }
    (folder.data / "slurm.json").write_text(json.dumps(settings))
    return [str(folder.data / "batch"), str(folder.data / "slurm.json")]


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
