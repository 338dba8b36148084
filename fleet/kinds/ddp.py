"""A model that the data-parallel engine trains, from a function that builds it."""

from fleet.cluster.to_scheduler import TRAINER
from fleet.jobs.kind import JobKind
from gpufleet.spec import JobSpec


def trainer_labels(spec: JobSpec) -> list[str]:
    """Ask for the trainer, unless the job's environment is on the hosts already and brings its own."""
    return [] if spec.environment and (spec.environment.venv or spec.environment.conda) else [TRAINER]


class Kind(JobKind):
    saves_shards = False

    def default_name(self, spec: JobSpec) -> str:
        assert spec.ddp and spec.ddp.entry
        return spec.ddp.entry[:60]

    def required_labels(self, spec: JobSpec) -> list[str]:
        return trainer_labels(spec)

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], float | None]:
        assert spec.ddp and spec.ddp.entry
        return ("ddp:" + spec.ddp.entry.replace("/", ":"),), spec.ddp.steps
