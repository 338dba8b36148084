"""A model server: one base with any number of its adapters. `fleet.adapters.serving` starts it."""

from collections.abc import Sequence
from typing import Any

from django.conf import settings

from fleet.accounts.models import User
from fleet.adapters import serving_memory
from fleet.adapters.models import Adapter
from fleet.core.errors import NotAllowed
from fleet.jobs.kind import Sized
from fleet.jobs.models import Job, Launch
from fleet.kinds.ddp import trainer_labels
from fleet.services.kind import PortKind
from gpufleet.spec import JobSpec


class Kind(PortKind):
    name_is_public = sizes_itself = True
    keeps_workdir = False
    banner = "dashboard/_model_server.html"

    def default_name(self, spec: JobSpec) -> str:
        assert spec.model_server
        return f"serving {spec.model_server.base_model.rstrip('/').rpartition('/')[2][:150]}"

    def check(self, job: Job) -> None:
        super().check(job)
        wanted = job.parsed.model_server
        assert wanted
        found = Adapter.objects.select_related("job__project").in_bulk(wanted.adapters)
        for pk in wanted.adapters:
            if pk not in found or not found[pk].job.is_open_to(job.owner):
                raise NotAllowed(
                    ("model_server.adapters", f"you have no adapter {pk}; `gpufleet adapters` lists them")
                )

    def required_labels(self, spec: JobSpec) -> list[str]:
        return super().required_labels(spec) + trainer_labels(spec)

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return ("model-server:",), None

    def size(self, job: Job, asked: Sized) -> Sized:
        return serving_memory.size(job, asked)

    def on_claim(self, launch: Launch) -> str:
        """Give it no port, as it is reached at /openai/v1."""
        return ""

    def urls_of(self, jobs: Sequence[Job]) -> dict[int, str]:
        return {job.pk: f"{settings.PUBLIC_URL}/openai/v1" for job in jobs}

    def readable_routes(self, job: Job) -> str:
        served = Adapter.objects.filter(model_servers__job=job).values_list("pk", flat=True)
        ids = {*served, *job.spec["model_server"].get("adapters", ())}
        return f"/adapters/({'|'.join(map(str, ids))})/download"

    def banner_context(self, job: Job, viewer: User) -> dict[str, Any]:
        served = Adapter.objects.filter(model_servers__job=job).order_by("pk")[:50]
        return super().banner_context(job, viewer) | {"served": served}
