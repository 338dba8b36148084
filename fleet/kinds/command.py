"""A command, which the worker runs as it is given."""

from fleet.jobs.kind import JobKind, Sized
from fleet.jobs.models import Job
from gpufleet.spec import JobSpec


class Kind(JobKind):
    def history_key(self, spec: JobSpec) -> tuple[str | tuple[str, ...], float | None]:
        if spec.slurm is None:
            return super().history_key(spec)
        return ("sbatch:" + spec.slurm.job_name.replace("/", ":"), *spec.slurm.arguments), None

    def size(self, job: Job, asked: Sized) -> Sized:
        return Sized(asked.request, [*(job.parsed.slurm.remarks if job.parsed.slurm else ()), *asked.notes])
