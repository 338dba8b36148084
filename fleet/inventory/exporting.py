"""The inventory as a file that imports again without changing anything."""

import csv
import io
import json
import re
from typing import Any, Literal

import yaml

from fleet.core.spreadsheets import as_cell
from fleet.inventory.declared_vs_found import pair_up
from fleet.inventory.models import Gpu, Node
from gpufleet.errors import InvalidInput
from gpufleet.inventory.schema import CardEntry, NodeEntry

Format = Literal["yaml", "json", "csv"]
CONTENT_TYPES = {"yaml": "application/yaml", "json": "application/json", "csv": "text/csv"}
_COLUMNS = (
    *("name", "host", "cpus", "ram_mb", "max_adapters", "labels", "notes"),
    *("gpus", "gpu_type", "vram_mb", "memory_type", "usable_share", "speed", "gpu_uuids"),
)


def cards_of(node: Node) -> list[tuple[Gpu, Gpu]]:
    """Return the declared cards, or else the found ones, each with the row that holds its settings."""
    rows = [gpu for gpu in node.gpus.all() if not gpu.removed] if node.pk else []
    declared, found = [gpu for gpu in rows if not gpu.found], [gpu for gpu in rows if gpu.found]
    stand_ins = {card.pk: gpu for card, gpu in pair_up(declared, found)}
    return [(card, stand_ins.get(card.pk, card)) for card in declared or found]


def entry_of(node: Node) -> NodeEntry:
    return NodeEntry(
        name=node.name,
        host=node.host,
        cpus=node.declared_cpus,
        ram_mb=node.declared_ram_mb,
        max_adapters=node.slots,
        labels=node.labels,
        notes=node.notes,
        gpus=[
            CardEntry(
                uuid=card.uuid,
                type=card.type,
                vram_mb=card.vram_total_mb,
                memory_type="unified" if card.unified else "discrete",
                usable_share=settings.usable_share,
                speed=settings.speed,
            )
            for card, settings in cards_of(node)
        ],
    )


def export(file_format: Format) -> str:
    entries = [entry_of(node) for node in Node.objects.filter(retired_at=None).prefetch_related("gpus")]
    if file_format == "csv":
        return _as_csv(entries)
    nodes = [
        {**e.model_dump(exclude_defaults=True), "max_adapters": e.max_adapters or "none"} for e in entries
    ]
    if file_format == "json":
        return json.dumps({"nodes": nodes}, indent=2, ensure_ascii=False) + "\n"
    return yaml.safe_dump({"nodes": nodes}, sort_keys=False, allow_unicode=True)


def _as_csv(entries: list[NodeEntry]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for entry in entries:
        writer.writerow({key: as_cell(value) for key, value in _row(entry).items()})
    return text.getvalue()


def _row(entry: NodeEntry) -> dict[str, Any]:
    kinds = {card.model_copy(update={"uuid": ""}) for card in entry.gpus}
    if len(kinds) > 1 or any(re.search("[;,|=]", key + value) for key, value in entry.labels.items()):
        raise InvalidInput(
            ("format", f"one CSV row can't hold the mixed cards or labels of {entry.name}; use yaml or json")
        )
    card = kinds.pop().model_dump(exclude={"uuid"}) if kinds else {}
    return {
        **entry.model_dump(exclude={"gpus", "labels"}),
        "cpus": entry.cpus and f"{entry.cpus:g}",
        "labels": ";".join(f"{key}={value}" for key, value in entry.labels.items()),
        "gpus": len(entry.gpus),
        "gpu_type": card.pop("type", ""),
        "gpu_uuids": " ".join(gpu.uuid for gpu in entry.gpus) if all(gpu.uuid for gpu in entry.gpus) else "",
        **card,
    }
