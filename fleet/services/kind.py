"""What the kinds of job that listen on a port have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.conf import settings
from django.db.models import F

from fleet.accounts.models import User
from fleet.inventory.models import Gpu
from fleet.jobs.models import Job, Launch
from fleet.jobs.session_kind import SessionKind
from fleet.services import addresses
from fleet.tunnel.job_http import key_of
from gpufleet import schemas, wire
from gpufleet.service_spec import KEY_VARIABLE
from gpufleet.states import JobState, Reason


class PortKind(SessionKind):
    has_port, banner = True, "dashboard/_service.html"

    def on_claim(self, launch: Launch) -> str:
        if addresses.give(launch.job):
            return ""
        return (
            f"It has no address, as all {len(settings.SERVICE_PORTS)} of the server's are in use. "
            f"`gpufleet forward {launch.job.pk} 8888` reaches it, and an admin can widen "
            "GPUFLEET_SERVICE_PORTS."
        )

    def secrets_for(self, launch: Launch) -> dict[str, str]:
        return {KEY_VARIABLE: key_of(launch)}

    def flaw_in_results(self, launch: Launch) -> tuple[Reason, str] | None:
        if wire.READY_NOTICE in launch.notices:
            return None
        return (
            Reason.SETUP_FAILED,
            "It exited before it was ready. It must listen on $PORT, and stay in the foreground.",
        )

    def banner_context(self, job: Job, viewer: User) -> dict[str, Any]:
        limit_s = job.parsed.idle_limit or settings.IDLE_LIMIT_S
        return {"uses": addresses.is_usable_by(job, viewer), "idle_limit_s": limit_s}

    def urls_of(self, jobs: Sequence[Job]) -> dict[int, str]:
        return addresses.urls_of(jobs)

    def api_fields(self, jobs: Sequence[Job], gpus: Mapping[int, list[Gpu]]) -> dict[int, dict[str, Any]]:
        running = Launch.objects.filter(
            attempts__job__in=jobs, attempts__state=JobState.RUNNING, node__online=True
        )
        ready = {one.of_job for one in running.annotate(of_job=F("attempts__job")) if addresses.is_ready(one)}  # type: ignore[attr-defined]
        urls = self.urls_of(jobs)
        return {
            job.pk: {
                "service": schemas.Service(
                    url=urls.get(job.pk), ready=job.pk in ready, share=addresses.share_of(job)
                )
            }
            for job in jobs
        }
