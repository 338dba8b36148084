"""Template filters for sizes, times and memory bars. An unknown value never looks like 0."""

import json
import uuid
from datetime import datetime
from typing import Any, Literal

from django import template
from django.utils import timezone
from django.utils.html import format_html

from fleet.cluster import to_scheduler
from fleet.cluster.node_state import CardView
from fleet.dashboard.form_errors import with_local_times
from gpufleet import describe, describe_parallel, schemas, sweeps, units
from scheduler import HAS

register = template.Library()
register.filter("local_times", with_local_times)
register.filter("size", units.show_size)
register.filter("bytes", units.show_bytes)
for function in (
    *(describe.commit, describe.counts, describe.exports, describe.finishes, describe.gain, describe.number),
    *(describe.on_cpu, describe.quota, describe.rows_lost, describe.starts, describe.where),
    *(describe_parallel.auto_decision, describe_parallel.auto_figures, describe_parallel.auto_way),
    *(describe_parallel.rank_state, sweeps.as_text, sweeps.label, units.exact_size),
):
    register.filter(function.__name__, function)


@register.filter
def duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else units.show_duration(seconds)


@register.filter
def ago(moment: datetime | None) -> str:
    return f"{duration((timezone.now() - moment).total_seconds())} ago" if moment else "never"


@register.filter
def ran_for(timed: schemas.Job | schemas.Attempt) -> str:
    return describe.ran_for(timed, timezone.now())


@register.filter
def measure(value: float | Literal[""] | None, unit: str) -> str:
    return "unknown" if value is None or value == "" else f"{value:.0f}{unit}"


@register.filter
def asked(stored: dict[str, Any]) -> str:
    """Describe a stored resource request in words."""
    try:
        request = to_scheduler.read_request(stored)
    except (KeyError, TypeError):
        return "unknown"
    cards = f"{request.gpus} GPU{'s' if request.gpus > 1 else ''}"
    if request.vram_mb:
        cards += f" {'of at least' if request.exclusive else 'with'} {units.show_size(request.vram_mb)}"
        cards += " each" * (request.gpus > 1)
    parts = [
        request.nodes > 1 and f"{request.nodes} nodes",
        request.gpus and cards + (f" ({' or '.join(request.gpu_types)})" if request.gpu_types else ""),
        f"{request.cpus:g} CPU{'' if request.cpus == 1 else 's'}",
        request.ram_mb and f"{units.show_size(request.ram_mb)} RAM",
        *(
            key if value == HAS else f"{key}={value}"
            for key, value in request.labels.items()
            if key not in (to_scheduler.TRAINER, to_scheduler.CURRENT_TRAINER, to_scheduler.KEEPS_WORKDIR)
        ),
        request.node and f"on {request.node}",
        request.exclude and f"not on {', '.join(request.exclude)}",
    ]
    return ", ".join(str(part) for part in parts if part)


@register.filter
def segments(card: CardView) -> list[dict[str, Any]]:
    """Split a card's memory into the parts of its bar, from left to right. They add up to its total."""
    total_mb = card.gpu.vram_total_mb
    if not total_mb:
        return []
    foreign_mb = card.foreign_mb or 0
    whole = any(reservation.whole for reservation in card.reservations)
    ours_mb = max(0, (card.used_mb or 0) - foreign_mb)
    wanted = [
        ("used", "used by our jobs", ours_mb),
        ("reserved", "reserved but unused", (total_mb - foreign_mb if whole else card.charged_mb) - ours_mb),
        ("foreign", "used outside gpufleet", foreign_mb),
        ("free", "free", card.free_mb or 0),
        ("held", "held back", total_mb),
    ]
    found, left_mb = [], total_mb
    for kind, label, wanted_mb in wanted:
        size_mb = max(0, min(wanted_mb, left_mb))
        left_mb -= size_mb
        if size_mb:
            percent = round(100 * size_mb / total_mb, 2)
            found.append({"kind": kind, "label": label, "mb": size_mb, "percent": percent})
    return found


@register.simple_tag
def once() -> str:
    """Render the field by which the server knows a form that was sent twice."""
    return format_html('<input type="hidden" name="key" value="{}">', uuid.uuid4().hex)


@register.filter
def as_json(value: object) -> str:
    return json.dumps(value)
