"""What a worker is told once it has claimed a launch."""

from django.utils.crypto import salted_hmac

from fleet.core import sql
from fleet.inventory import datasets
from fleet.inventory.models import Gpu, Node
from fleet.jobs.models import Artifact, Job, Launch, Reservation
from fleet.jobs.storage.artifacts import CHECKPOINT, outputs_of, own_path
from fleet.vault import job_secrets
from gpufleet import wire
from gpufleet.connection import is_loopback

# A whole card counts as free while a desktop holds up to this much of it.
DESKTOP_MB = 1024
# An attached launch reserves nothing, but its process needs a limit.
ATTACHED_CPUS = 1


def order_for(launch: Launch) -> wire.Order:
    attempt = launch.attempt
    job, nodes = attempt.job, attempt.request["nodes"]
    parts = list(attempt.launches.select_related("node")) if nodes > 1 or launch.base_key else [launch]
    held = (
        sql.select(Reservation, "gpu", launch=launch.pk) if attempt.request["gpus"] or attempt.cards else []
    )
    stops_early = job.sweep and job.sweep.spec.get("early_stopping")
    return wire.Order(
        job_id=job.pk,
        attempt=attempt.number,
        owner=job.owner.username,
        spec=job.handler.spec_for(job, launch.node),
        cpus=launch.cpus or ATTACHED_CPUS,
        ram_mb=launch.ram_mb or None,
        caps_ram=launch.caps_ram,
        cards=[_share(one, one.gpu) for one in sorted(held, key=lambda one: one.pk)],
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


def may_fetch(launch: Launch, sha256: str) -> bool:
    is_upload = sha256 in launch.job.parsed.uploads
    return is_upload or any(file.sha256 == sha256 for file in _files(launch, sha256=sha256))


def _files(launch: Launch, **which: str) -> list[wire.File]:
    """List its checkpoint, its parents' outputs, and the inputs of its kind."""
    attempt, job, found = launch.attempt, launch.job, dict[str, Artifact]()
    if attempt.number > 1:
        earlier = {"launch__attempts__job": job, "launch__attempts__number__lt": attempt.number}
        saved = Artifact.objects.filter(**earlier, **which, launch__rank=launch.rank, area=CHECKPOINT)
        found |= {f"checkpoint/{own_path(file)}": file for file in saved.select_related("launch")}
    if job.parsed.after:
        parents = Job.objects.filter(pk__in=job.parsed.after).only("owner", "project")
        readable = Job.objects.filter(pk__in=[one.pk for one in parents if one.is_open_to(job.owner)])
        found |= {f"inputs/{file.job_id}/{file.path}": file for file in outputs_of(readable).filter(**which)}  # type: ignore[attr-defined]
    for folder, files in job.handler.inputs(job).items():
        found |= {f"inputs/{folder}/{file.path}": file for file in files}
    return [wire.File(path=path, sha256=file.sha256) for path, file in found.items()]


def _share(reservation: Reservation, gpu: Gpu) -> wire.CardShare:
    needs_free_mb = reservation.vram_mb
    if reservation.whole and not gpu.unified:
        needs_free_mb = max(0, min(needs_free_mb, (gpu.vram_total_mb or 0) - DESKTOP_MB))
    vram_mb, whole = reservation.vram_mb or None, reservation.whole
    return wire.CardShare(uuid=gpu.uuid, vram_mb=vram_mb, whole=whole, needs_free_mb=needs_free_mb)


def _address(node: Node) -> str:
    """Return the address at which peers reach a node: the inventory's, if its worker knows only loopback."""
    address: str = node.facts.get("address", "")
    return node.host if node.host and (not address or is_loopback(address)) else address
