"""Nodes as the API shows them."""

from django.utils import timezone

from fleet.cluster.node_state import CardView, NodeView, once_per_view
from fleet.inventory import versions
from fleet.serializers import from_row
from gpufleet import schemas


def show_node(view: NodeView) -> schemas.Node:
    node, reading = view.node, view.reading
    is_reclaimed = node.reclaimed_until and node.reclaimed_until > timezone.now()
    return from_row(
        schemas.Node,
        node,
        state=view.state,
        reason=view.reason,
        enrolled=bool(node.credential_digest),
        address=node.facts.get("address") or node.host,
        cpus=view.cpus,
        cpu_pct=reading.cpu_pct if reading else None,
        ram_total_mb=view.ram_mb,
        ram_available_mb=reading.ram_available_mb if reading else None,
        disk_free_mb=reading.disk_free_mb if reading else None,
        enforcement=node.facts.get("enforcement"),
        containers=node.facts.get("containers", ""),
        containers_problem=node.facts.get("containers_problem", ""),
        open_to=None if view.open_to is None else sorted(view.open_to),
        owner=node.owner.username if node.owner else None,
        reclaimed_until=node.reclaimed_until if is_reclaimed else None,
        version=node.facts.get("version"),
        outdated=versions.is_outdated(node),
        torch=view.training.torch or None,
        training_problem=view.training.problem,
        training_remedy=view.training.remedy,
        takes_upgrades=node.facts.get("takes_upgrades", False),
        upgrade={"state": node.upgrade_state, "detail": node.upgrade_detail} if node.upgrade_state else None,
        differences=view.differences,
        gpus=[_show_card(view, card) for card in view.cards],
    )


@once_per_view
def node_as_json(view: NodeView) -> str:
    return show_node(view).model_dump_json()


def _show_card(view: NodeView, card: CardView) -> schemas.Gpu:
    gpu, reading = card.gpu, card.reading
    job_ids = {reservation.launch_id: reservation.launch.job.pk for reservation in card.reservations}
    return from_row(
        schemas.Gpu,
        gpu,
        uuid=gpu.uuid or None,
        memory_type="unified" if gpu.unified else "discrete",
        vram_used_mb=card.used_mb,
        vram_usable_mb=card.usable_mb,
        vram_reserved_mb=card.reserved_mb,
        vram_foreign_mb=card.foreign_mb,
        utilization_pct=reading.utilization_pct if reading else None,
        temperature_c=reading.temperature_c if reading else None,
        power_w=reading.power_w if reading else None,
        speed=card.speed,
        healthy=not card.problem,
        cordoned=bool(gpu.cordon_reason),
        reason=card.unavailable,
        training_problem=view.training.problem or view.why_no_training(card),
        attributed=card.attributed,
        processes=[
            from_row(schemas.GpuProcess, process, job_id=process.launch and job_ids.get(process.launch))
            for process in card.processes
        ],
    )
