"""The inventory as a file that imports again without changing anything."""

import csv
import io
import json
import re
from collections import Counter
from typing import Any, Literal

import yaml

from fleet.inventory import card_settings, node_settings
from fleet.inventory.models import Node
from gpufleet.inventory.parsing import needs_apostrophe
from gpufleet.inventory.schema import CardEntry, labels_text

Format = Literal["yaml", "json", "csv"]
CONTENT_TYPES = {"yaml": "application/yaml", "json": "application/json", "csv": "text/csv"}
_CARD_COLUMNS = {key: key for key in ("vram_mb", "memory_type", *card_settings.SETTINGS)}
_COLUMNS = (
    *("name", "host", "cpus", "ram_mb", "max_adapters", "labels", "notes"),
    *("gpus", "gpu_type", *_CARD_COLUMNS, "gpu_uuids"),
    *("trust_everyone", "owner", "hours", "time_zone"),
)


def export(file_format: Format) -> str:
    nodes = Node.objects.filter(retired_at=None).select_related("owner").prefetch_related("gpus")
    cards = {node: card_settings.entries_of(node) for node in nodes}
    # Two workers on one machine find the same cards, and a file may name a UUID only once.
    uses = Counter(card.uuid.lower() for own in cards.values() for card in own)
    entries = [
        _entry(
            node,
            [card.model_copy(update={"uuid": ""}) if uses[card.uuid.lower()] > 1 else card for card in own],
        )
        for node, own in cards.items()
    ]
    if file_format == "csv":
        return _as_csv(entries)
    document = {"nodes": [entry | {"max_adapters": entry.get("max_adapters", "none")} for entry in entries]}
    if file_format == "json":
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def _entry(node: Node, cards: list[CardEntry]) -> dict[str, Any]:
    """Return what is set on a node, by a file's keys."""
    values = {"name": node.name, **node_settings.values_of(node)}
    values["max_adapters"] = values.pop("slots")
    values["gpus"] = [card.model_dump(exclude_defaults=True) for card in cards]
    return {key: value for key, value in values.items() if value}


def _as_csv(entries: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for entry in entries:
        row = entry | _card_cells(entry.get("gpus", []))
        row["labels"] = labels_text(entry.get("labels", {}), ";")
        row["trust_everyone"] = "yes" if entry.get("trust_everyone") else "no"
        writer.writerow({key: _cell(value) for key, value in row.items()})
    return text.getvalue()


def _cell(value: object) -> str:
    """Write a value so that neither a spreadsheet nor an import takes it for something else."""
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return f"'{text}" if text and needs_apostrophe(text) else text


def _card_cells(cards: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a count and a column for each key, with `a|b` where cards differ. Failing that, a JSON list."""
    uuids = [card["uuid"] for card in cards if "uuid" in card]
    types = [card.get("type", "unknown") for card in cards]
    if (
        len(uuids) not in (0, len(cards))
        or any(re.search(r"[\s;,|]", uuid) for uuid in uuids)
        or any("|" in one or needs_apostrophe(one) for one in types)
    ):
        return {"gpus": json.dumps(cards, ensure_ascii=False)}
    columns = {"gpu_type": types}
    for key in _CARD_COLUMNS:
        columns[key] = [_cell(card.get(key, CardEntry.model_fields[key].default) or "") for card in cards]
    cells = {key: "|".join(each if len(set(each)) > 1 else each[:1]) for key, each in columns.items()}
    return cells | {"gpus": len(cards), "gpu_uuids": " ".join(uuids)}
