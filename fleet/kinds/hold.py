"""A hold, which keeps cards for its owner to use by hand."""

from collections.abc import Mapping, Sequence
from typing import Any

import scheduler
from fleet.inventory.models import Gpu
from fleet.jobs.kind import JobKind
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import with_jobs
from fleet.lifecycle import permissions
from gpufleet import schemas
from gpufleet.spec import JobSpec
from gpufleet.states import JobState


class Kind(JobKind):
    runs_code, name_is_public, notify_on = False, True, ("started",)
    keeps_workdir, is_open_ended = False, True

    def default_name(self, spec: JobSpec) -> str:
        return "held by hand"

    def check(self, job: Job) -> None:
        permissions.check_time_held(job.owner, "time_limit", job.parsed.time_limit or 0)

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return ("hold:",), None

    def time_left(self, time_limit_s: float | None, elapsed_s: float) -> scheduler.Estimate:
        left_s = max(1, (time_limit_s or 0) - elapsed_s)
        return scheduler.Estimate(left_s, left_s, "its expiry, unless it is released or extended")

    def api_fields(self, jobs: Sequence[Job], gpus: Mapping[int, list[Gpu]]) -> dict[int, dict[str, Any]]:
        running = Launch.objects.filter(attempts__job__in=jobs, attempts__state=JobState.RUNNING)
        launches = with_jobs("node", pk=list(running.values_list("pk", flat=True)))
        started = [launch for launch in launches if launch.attempt.started_at]
        return {launch.job.pk: {"hold": _show(launch, gpus.get(launch.job.pk, []))} for launch in started}


def _show(launch: Launch, gpus: list[Gpu]) -> schemas.Hold:
    idle = [since for gpu in gpus if (since := gpu.long_idle_since)]
    devices = ",".join(gpu.uuid if gpu.mig_parent else str(gpu.index) for gpu in gpus)
    return schemas.Hold(
        node=launch.node.name,
        address=launch.node.host or launch.node.facts.get("hostname", ""),
        variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": devices},
        expires_at=launch.attempt.deadline,
        idle_since=max(idle) if idle and len(idle) == len(gpus) else None,
    )
