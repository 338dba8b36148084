"""A model that the data-parallel engine trains, from a function that builds it."""

from fleet.cluster.node_cache import load_fleet
from fleet.cluster.to_scheduler import CURRENT_TRAINER, TRAINER
from fleet.jobs.kind import JobKind, Sized
from fleet.jobs.models import Job
from gpufleet import trainer_versions
from gpufleet.spec import JobSpec


def trainer_labels(spec: JobSpec) -> list[str]:
    """Ask for the trainer, unless the job's environment is on the hosts already and brings its own."""
    has_own = spec.environment and (spec.environment.venv or spec.environment.conda)
    # The worker reads the job before any trainer does, and an older one refuses what it doesn't know.
    return [TRAINER] * (not has_own) + [CURRENT_TRAINER] * bool(trainer_versions.newer_ddp_settings(spec.ddp))


def older_worker_notes(newer: list[str]) -> list[str]:
    """Name the nodes that could train, but whose workers don't know the settings `newer`."""
    older = [
        view.node.name
        for view in (load_fleet() if newer else ())
        if view.node.facts.get("can_train", True)
        and trainer_versions.reported_in(view.node.facts) < trainer_versions.CURRENT
    ]
    names = ", ".join(older[:5]) + f" and {len(older) - 5} more" * (len(older) > 5)
    advice = "an admin can upgrade gpufleet there"
    return [f"The worker on {names} is too old for {', '.join(newer)}; {advice}."] * bool(older)


class Kind(JobKind):
    saves_shards = False

    def default_name(self, spec: JobSpec) -> str:
        assert spec.ddp and spec.ddp.entry
        return spec.ddp.entry[:60]

    def required_labels(self, spec: JobSpec) -> list[str]:
        return trainer_labels(spec)

    def size(self, job: Job, asked: Sized) -> Sized:
        notes = older_worker_notes(trainer_versions.newer_ddp_settings(job.parsed.ddp))
        return Sized(asked.request, [*asked.notes, *notes])

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], float | None]:
        assert spec.ddp and spec.ddp.entry
        return ("ddp:" + spec.ddp.entry.replace("/", ":"),), spec.ddp.steps
