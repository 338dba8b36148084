"""TensorBoard, which reads other jobs' event files and metrics through the API."""

from fleet.core.errors import NotAllowed
from fleet.jobs.models import Job
from fleet.services.kind import PortKind
from gpufleet.spec import JobSpec


def _shown(spec: JobSpec) -> list[int]:
    return spec.tensorboard.jobs if spec.tensorboard else []


class Kind(PortKind):
    name_is_public = takes_key_as_login = True
    keeps_workdir = False

    def default_name(self, spec: JobSpec) -> str:
        ids = _shown(spec)
        return (
            f"TensorBoard of job{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:8]))}{'…' * (len(ids) > 8)}"
        )

    def check(self, job: Job) -> None:
        super().check(job)
        found = Job.objects.select_related("project").in_bulk(_shown(job.parsed))
        for pk in _shown(job.parsed):
            if pk not in found or not found[pk].is_open_to(job.owner):
                problem = f"there is no job {pk} that you may read; `gpufleet jobs` lists them"
                raise NotAllowed(("tensorboard.jobs", problem))

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return ("tensorboard:",), None

    def readable_routes(self, job: Job) -> str:
        ids = "|".join(map(str, _shown(job.parsed)))
        return f"/jobs/({ids})(/metrics|/(artifacts|live-files)(/.*tfevents[^/]*)?)?"
