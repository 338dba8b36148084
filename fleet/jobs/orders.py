"""What a worker is told once it has claimed a launch."""

from django.db.models import QuerySet

from fleet.inventory.models import Node
from fleet.jobs.models import Artifact, Launch, Reservation
from gpufleet import wire
from gpufleet.connection import is_loopback
from gpufleet.states import LaunchState

# A whole card counts as free while a desktop holds up to this much of it.
DESKTOP_MB = 1024


def order_for(launch: Launch) -> wire.Order:
    attempt = launch.attempt
    job = attempt.job
    parts = list(attempt.launches.select_related("node"))
    return wire.Order(
        job_id=job.pk,
        attempt=attempt.number,
        owner=job.owner.username,
        spec=job.spec,
        cpus=launch.cpus,
        ram_mb=launch.ram_mb or None,
        cards=[_share(reservation) for reservation in launch.reservations.select_related("gpu")],
        lease_s=launch.lease_s,
        rank=launch.rank,
        nodes=len(parts),
        master_address=_address(parts[0].node) if len(parts) > 1 else "127.0.0.1",
        master_port=attempt.master_port,
        checkpoint_files=[_own_path(file) for file in checkpoint_for(launch).select_related("launch")],
    )


def _share(reservation: Reservation) -> wire.CardShare:
    gpu = reservation.gpu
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


def checkpoint_for(launch: Launch) -> QuerySet[Artifact]:
    """The checkpoint folder as this rank left it in the latest earlier attempt that sent all of one."""
    attempt = launch.attempt
    source = (
        Launch.objects.filter(
            attempts__job=attempt.job_id,
            attempts__number__lt=attempt.number,
            rank=launch.rank,
            state=LaunchState.ENDED,
            artifacts__area="checkpoint",
        )
        .order_by("-attempts__number")
        .first()
    )
    return source.artifacts.filter(area="checkpoint") if source else Artifact.objects.none()


def stored_path(launch: Launch, path: str) -> str:
    """In a gang, each rank but the first has a folder of its own among the job's files."""
    return f"rank-{launch.rank}/{path}" if launch.rank else path


def _own_path(file: Artifact) -> str:
    return file.path.removeprefix(stored_path(file.launch, ""))
