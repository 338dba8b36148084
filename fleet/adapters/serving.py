"""Which adapters are served, and keeping a model server running for them while they are asked for."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from pydantic import Field

from fleet import lifecycle, submission
from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.adapters import actions
from fleet.adapters.models import Adapter, ModelServer
from fleet.core import notify
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.jobs.models import Job
from fleet.services import addresses
from gpufleet.fields import Count, Ids, Line, Slug, Strict
from gpufleet.jobfile import with_changes
from gpufleet.service_spec import Share
from gpufleet.spec import JobSpec
from gpufleet.states import JobState, Reason

RETRY_AFTER = timedelta(minutes=1)
_SECTIONS = {
    "model_server": ("max_length", "max_batch", "engine"),
    "resources": ("gpus", "vram", "cpus", "node"),
}


class Wish(Strict):
    """The adapters to serve. The other settings are for a server that is not running."""

    adapters: Ids = Field(min_length=1)
    max_length: Count | None = None
    max_batch: Count | None = None
    engine: Line | None = None
    gpus: Count | None = Field(None, ge=0, le=1)
    vram: Line | None = None
    cpus: float | None = None
    node: Slug | None = None
    idle_limit: Line | None = None
    share: Share | None = None

    def changes(self) -> dict[str, Any]:
        """Return the settings that were given, as changes to a model server's job."""
        given = self.model_dump(exclude_none=True, exclude={"adapters", "share"})
        places = {key: f"{section}." for section, keys in _SECTIONS.items() for key in keys}
        no_card = {"resources.vram": None, "resources.gpu_types": None} if self.gpus == 0 else {}
        return no_card | {places.get(key, "") + key: value for key, value in given.items()}


def _key_of(adapter: Adapter) -> str:
    """Return what adapters must have in common to share a base."""
    job, trained = adapter.job, adapter.job.parsed.adapter
    assert trained
    # A folder in a job's code, or on one node, is another model elsewhere.
    place = [job.parsed.code, job.parsed.workdir] if adapter.base_model.startswith(".") else []
    place += [job.request["node"]] if adapter.base_model.startswith("/") and job.request["node"] else []
    parts = [job.owner_id, job.project_id, adapter.base_model, adapter.base_revision, trained.quantize, place]
    return hashlib.sha256(json.dumps([*parts, sorted(trained.modules_to_save)]).encode()).hexdigest()


def _first_job(adapter: Adapter) -> dict[str, Any]:
    """Return a model server that runs where, and with what, the adapter was trained."""
    trained, job = adapter.job.parsed.adapter, actions.surroundings_of(adapter)
    assert trained
    if adapter.job.request["gpus"]:
        job["resources"] |= {"gpus": 1, "vram": "auto", "gpu_types": adapter.job.request["gpu_types"]}
    base = {"base_model": adapter.base_model, "revision": adapter.base_revision or None}
    settings = base | {"precision": trained.precision, "quantize": trained.quantize}
    return job | {"kind": "model_server", "model_server": settings}


def in_service() -> QuerySet[ModelServer]:
    """Find the model servers that requests may start. Cancelling a server's job takes it out."""
    cancelled = {"job__state": JobState.CANCELLED}
    servers = ModelServer.objects.exclude(**cancelled).exclude(job__cancel_requested=True)
    return servers.select_related("job__owner", "job__project").order_by("pk")


def serve(adapters: Sequence[Adapter], wish: Wish, by: User) -> list[Job]:
    """Add each adapter to the model server of its base, and have those running. Return their jobs."""
    groups = defaultdict(list)
    for adapter in adapters:
        groups[_key_of(adapter)].append(adapter)
    with exclusive():
        return [_serve(key, group, wish, by) for key, group in groups.items()]


def _serve(key: str, adapters: list[Adapter], wish: Wish, by: User) -> Job:
    server = in_service().filter(key=key).first()
    earlier = list(server.adapters.values_list("pk", flat=True)) if server else []
    before = server.job.spec if server else _first_job(adapters[0])
    wanted = JobSpec.parse(with_changes(before, wish.changes())).to_json()
    if server and server.job.active:
        if wanted != JobSpec.parse(before).to_json():
            remedy = f"Leave them out to join it, or `gpufleet cancel {server.job_id}` first."
            raise Refusal(f"Job {server.job_id} serves that base already, with other settings. {remedy}")
        job = server.job
    else:
        job = _start(adapters[0].job.owner, wanted, [*earlier, *(one.pk for one in adapters)], by)
    server, _ = ModelServer.objects.update_or_create(key=key, defaults={"job": job})
    server.adapters.set([*earlier, *adapters])
    if wish.share and wish.share != addresses.share_of(job):
        addresses.share(job, by, wish.share)
    named = ", ".join(str(one.pk) for one in adapters)
    lifecycle.record(job.pk, "notice", f"It serves adapter {named}, as {by} asked.")
    audit.record(by, f"Served adapter {named}, by job {job.pk}")
    notify.changed("adapters")
    return job


def _start(owner: User, job: dict[str, Any], adapter_ids: list[int], by: User) -> Job:
    at_its_start = sorted(set(adapter_ids))[-1000:]
    return submission.submit(
        owner, JobSpec.parse(with_changes(job, {"model_server.adapters": at_its_start})), by=by
    )


def unserve(adapter: Adapter, by: User) -> None:
    with exclusive():
        if (server := in_service().filter(adapters=adapter).first()) is None:
            raise Refusal(f"Adapter {adapter.pk} is not being served.")
        server.adapters.remove(adapter)
        audit.record(by, f"Stopped serving adapter {adapter.pk}")
        notify.changed("adapters")
        if not server.adapters.exists():
            lifecycle.cancel(server.job, by)
            server.delete()


def current_job(server_id: int, by: User) -> Job:
    """Return the server's job. One that has ended, as for being idle, is followed by a new one."""
    server = _still_served(server_id)
    if server.job.active:
        return server.job
    with exclusive():
        job = (server := _still_served(server_id)).job
        if job.ended_at is None:
            return job
        if (
            job.state == JobState.FAILED
            and job.reason != Reason.TIME_LIMIT
            and timezone.now() < job.ended_at + RETRY_AFTER
        ):
            raise Refusal(
                f"The model server, job {job.pk}, has failed: {job.detail} It is tried again in a minute."
            )
        if not job.owner.is_active:
            raise Refusal(f"The model server is of {job.owner}, who is switched off.")
        server.job = _start(job.owner, job.spec, list(server.adapters.values_list("pk", flat=True)), by)
        server.save(update_fields=["job"])
    return server.job


def _still_served(server_id: int) -> ModelServer:
    if (server := in_service().filter(pk=server_id).first()) is None:
        raise Refusal("The model server has been cancelled. `gpufleet adapters serve` starts it again.")
    return server
