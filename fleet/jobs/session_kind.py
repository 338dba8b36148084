"""What the kinds of job that people connect to have in common."""

from typing import TYPE_CHECKING, Any

from django.conf import settings

from fleet.core.errors import NotAllowed
from fleet.jobs.kind import JobKind
from gpufleet.spec import JobSpec
from gpufleet.units import exact_duration, show_duration

if TYPE_CHECKING:
    from fleet.inventory.models import Node
    from fleet.jobs.models import Job

TUNNELS = "a worker that opens terminals and ports"


class SessionKind(JobKind):
    def required_labels(self, spec: JobSpec) -> list[str]:
        return [TUNNELS]

    def check(self, job: "Job") -> None:
        most_s = max(settings.MAX_HOLD_S, settings.IDLE_LIMIT_S)
        if (job.parsed.idle_limit or 0) > most_s and not job.owner.is_superuser:
            raise NotAllowed(("idle_limit", f"may be {show_duration(most_s)} at most; lower it"))

    def spec_for(self, job: "Job", node: "Node") -> dict[str, Any]:
        return {"idle_limit": exact_duration(settings.IDLE_LIMIT_S)} | super().spec_for(job, node)
