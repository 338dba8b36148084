"""What the kinds of job that people connect to have in common."""

from typing import TYPE_CHECKING, Any

from django.conf import settings

import scheduler
from fleet.core.errors import NotAllowed
from fleet.jobs.kind import JobKind
from gpufleet.spec import JobSpec
from gpufleet.units import exact_duration, show_duration

if TYPE_CHECKING:
    from fleet.inventory.models import Node
    from fleet.jobs.models import Job

USUAL_S = 3600
TUNNELS = "a worker that opens terminals and ports"


class SessionKind(JobKind):
    is_open_ended = True

    def required_labels(self, spec: JobSpec) -> list[str]:
        return [TUNNELS]

    def check(self, job: "Job") -> None:
        most_s = max(settings.MAX_HOLD_S, settings.IDLE_LIMIT_S)
        if (job.parsed.idle_limit or 0) > most_s and not job.owner.is_superuser:
            raise NotAllowed(("idle_limit", f"may be {show_duration(most_s)} at most; lower it"))

    def time_left(self, time_limit_s: float | None, elapsed_s: float) -> scheduler.Estimate:
        if time_limit_s:
            left_s = max(1, time_limit_s - elapsed_s)
            return scheduler.Estimate(
                left_s, left_s, "its time limit, unless it is closed or falls idle first"
            )
        guess_s = max(USUAL_S, elapsed_s)
        return scheduler.Estimate(guess_s, 4 * guess_s, "a guess, as it lasts for as long as it is used")

    def spec_for(self, job: "Job", node: "Node") -> dict[str, Any]:
        return {"idle_limit": exact_duration(settings.IDLE_LIMIT_S)} | super().spec_for(job, node)
