"""What a worker is told once it has claimed a launch."""

from django.conf import settings
from django.utils.crypto import salted_hmac

from fleet.core import sql
from fleet.inventory import datasets
from fleet.inventory.models import Gpu, Node
from fleet.jobs.models import Job, Launch, Reservation
from fleet.jobs.storage import resuming
from fleet.vault import job_secrets
from fleet.workers import job_tokens, launch_files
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
    own_secrets = job.handler.secrets_for(launch) | job_tokens.variables_for(launch)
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
        node_addresses=[_address(part.node) for part in parts] if nodes > 1 else [],
        master_address=_address(parts[0].node) if nodes > 1 else "127.0.0.1",
        master_port=attempt.master_port,
        key=salted_hmac("attempt", str(parts[0].pk), algorithm="sha256").hexdigest(),
        files=[] if launch.base_key else launch_files.files_for(launch),
        attached_launches=launch.attached_launches.holding().count() if launch.base_key else 0,
        base_launch=launch.base_launch_id,
        secrets=job_secrets.values_for(job.owner, job.parsed) | own_secrets,
        datasets=datasets.paths_on(launch.node, job.parsed.all_datasets),
        file_names=job.parsed.file_names,
        early_stopping_group=str(job.sweep_id) if stops_early else None,
        array_job_id=min(sql.column(Job, "pk", sweep=job.sweep_id))
        if job.sweep_id and job.parsed.slurm
        else None,
        removed=resuming.removed_code(launch),
        workdir_limit_bytes=settings.MAX_WORKDIR_BYTES,
        keep_on_host_s=settings.KEEP_ON_HOST_S,
    )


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
