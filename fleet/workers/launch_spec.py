"""What a worker is told once it has claimed a launch."""

import contextlib
from typing import Any

from django.db.models import QuerySet
from django.utils.crypto import salted_hmac

from fleet.core import sql
from fleet.core.blobs import blob_path
from fleet.inventory import datasets
from fleet.inventory.models import Gpu, Node
from fleet.jobs.models import Artifact, Job, Launch, Reservation
from fleet.jobs.storage.artifacts import CHECKPOINT, own_path
from fleet.vault import job_secrets
from gpufleet import trainer_versions, wire
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.connection import is_loopback
from gpufleet.datasets import formats, read_examples
from gpufleet.errors import UserError
from gpufleet.spec import upload_digest
from gpufleet.states import JobState

# A whole card counts as free while a desktop holds up to this much of it.
DESKTOP_MB = 1024
# An attached launch reserves nothing, but its process needs a limit.
ATTACHED_CPUS = 1


def order_for(launch: Launch) -> wire.Order:
    attempt = launch.attempt
    job, nodes = attempt.job, attempt.request["nodes"]
    parts = list(attempt.launches.select_related("node")) if nodes > 1 or launch.base_key else [launch]
    held = sorted(sql.select(Reservation, launch=launch.pk), key=lambda reservation: reservation.pk)
    gpus = sql.by_pk(Gpu, (reservation.gpu_id for reservation in held))
    stops_early = job.sweep and job.sweep.spec.get("early_stopping")
    return wire.Order(
        job_id=job.pk,
        attempt=attempt.number,
        owner=job.owner.username,
        spec=_spec_for(launch.node, job),
        cpus=launch.cpus or ATTACHED_CPUS,
        ram_mb=launch.ram_mb or None,
        caps_ram=launch.caps_ram,
        cards=[_share(reservation, gpus[reservation.gpu_id]) for reservation in held],
        lease_s=launch.lease_s,
        rank=launch.rank,
        nodes=nodes,
        node_names=[part.node.name for part in parts],
        master_address=_address(parts[0].node) if nodes > 1 else "127.0.0.1",
        master_port=attempt.master_port,
        key=salted_hmac("attempt", str(parts[0].pk), algorithm="sha256").hexdigest(),
        files=[] if launch.base_key else _files(launch),
        attached_launches=launch.attached_launches.holding().count() if launch.base_key else 0,
        base_launch=launch.base_launch_id,
        secrets=job_secrets.values_for(job.owner, job.parsed),
        datasets=datasets.paths_on(launch.node, job.parsed.all_datasets),
        file_names=job.parsed.file_names,
        early_stopping_group=str(job.sweep_id) if stops_early else None,
    )


def _spec_for(node: Node, job: Job) -> dict[str, Any]:
    """Return the job's spec with no key that its node's worker would refuse."""
    spec, settings = (
        {key: value for key, value in job.spec.items() if key != "file_names"},
        job.parsed.adapter,
    )
    if settings:
        spec["adapter"] = trainer_versions.without_unused(spec["adapter"], settings)
        if trainer_versions.reported_in(node.facts) == trainer_versions.FIRST and settings.format == "auto":
            spec["adapter"] |= _format_by_name(settings, job.parsed.file_names)
    return spec


def _format_by_name(settings: AdapterSpec, file_names: dict[str, str]) -> dict[str, str]:
    """Say in `format` what an upload's name says, for a trainer that is not told names.

    Rows that were saved as .txt are not prose, so that holds only if the first row reads the same both ways.
    """
    [source, *_] = settings.datasets
    name, digest = file_names.get(source, ""), upload_digest(source)
    if not digest or (suggested := formats.format_by_name(name)) == "auto":
        return {}
    with contextlib.suppress(UserError, OSError):
        as_checked, as_suggested = (
            next(read_examples(blob_path(digest), one, settings.columns, name=name))
            for one in ("auto", suggested)
        )
        if as_checked == as_suggested:
            return {"format": suggested}
    return {}


def may_fetch(launch: Launch, sha256: str) -> bool:
    if sha256 in launch.job.parsed.uploads:
        return True
    return any(found.filter(sha256=sha256).exists() for found in _sources(launch).values())


def _files(launch: Launch) -> list[wire.File]:
    return [
        wire.File(
            path=f"{folder}/{own_path(file) if file.area == CHECKPOINT else file.path}", sha256=file.sha256
        )
        for folder, found in _sources(launch).items()
        for file in found.select_related("launch")
    ]


def _sources(launch: Launch) -> dict[str, QuerySet[Artifact]]:
    """By the folder that they go to: its checkpoint, its parents' outputs and the adapter it goes on from."""
    attempt, job = launch.attempt, launch.job
    sources = {}
    if attempt.number > 1:
        earlier = {"launch__attempts__job": job, "launch__attempts__number__lt": attempt.number}
        sources["checkpoint"] = Artifact.objects.filter(**earlier, launch__rank=launch.rank, area=CHECKPOINT)
    for parent in job.parents.all() if job.parsed.after else ():
        if parent.is_open_to(job.owner):
            sources[f"inputs/{parent.pk}"] = _outputs(launch__attempts__job=parent)
    if job.parsed.adapter and job.parsed.adapter.init_from:
        sources["inputs/adapter"] = _outputs(launch__attempts__job__adapter=job.parsed.adapter.init_from)
    return sources


def _outputs(**of: object) -> QuerySet[Artifact]:
    return Artifact.objects.filter(**of, launch__attempts__state=JobState.SUCCEEDED, area=wire.OUTPUT)


def _share(reservation: Reservation, gpu: Gpu) -> wire.CardShare:
    needs_free_mb = reservation.vram_mb
    if reservation.whole and not gpu.unified:
        needs_free_mb = max(0, min(needs_free_mb, (gpu.vram_total_mb or 0) - DESKTOP_MB))
    return wire.CardShare(
        uuid=gpu.uuid,
        vram_mb=reservation.vram_mb or None,
        whole=reservation.whole,
        needs_free_mb=needs_free_mb,
    )


def _address(node: Node) -> str:
    """A worker beside the server knows only its loopback address, so the inventory's is better there."""
    address: str = node.facts.get("address", "")
    return node.host if node.host and (not address or is_loopback(address)) else address
