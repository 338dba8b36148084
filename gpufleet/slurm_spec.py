"""The `slurm` section of a job, which `gpufleet sbatch` fills in: how its batch script is to be run."""

import signal
from typing import Annotated

from pydantic import AfterValidator, Field

from gpufleet.fields import Count, Line, Strict, Text

_Path = Annotated[Text, Field(min_length=1, max_length=4000)]


def _signal_name(name: str) -> str:
    if name not in signal.Signals.__members__:
        raise ValueError("must be the name of a signal, such as SIGUSR1")
    return name


class WarningSignal(Strict):
    name: Annotated[Line, AfterValidator(_signal_name)]
    before_s: Count = Field(60, ge=0, description="Before the time limit.")
    to_script: bool = Field(False, description="It goes to the script, and not to the tasks of srun.")


class SlurmSpec(Strict):
    job_name: Line = "sbatch"
    comment: Line = ""
    arguments: list[Text] = Field([], max_length=10_000)
    tasks: Count = Field(1, ge=1, le=100_000, description="In all. Each node has one at least.")
    cpus_per_task: Count = Field(1, ge=1)
    gpus_per_task: Count = Field(0, ge=0)
    array_task: Count | None = Field(None, ge=0, description="Its index in its array.")
    output: _Path | None = None
    error: _Path | None = None
    input: _Path | None = None
    append: bool = False
    chdir: _Path | None = Field(None, description="Within the job's folder.")
    signal: WarningSignal | None = None
    may_requeue: bool = Field(True, description="Whether `scontrol requeue` works.")
    variables: dict[Annotated[Line, Field(pattern="^SLURM_[A-Z_]+$")], Line] = Field({}, max_length=100)
    remarks: list[Annotated[Text, Field(max_length=500)]] = Field(
        [], max_length=100, description="What the script asks for that has no effect."
    )
