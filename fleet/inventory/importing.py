"""Updating the inventory from a file, all or nothing."""

from django.db import transaction

from fleet.accounts.models import User
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.exporting import cards_of, entry_of
from fleet.inventory.models import Gpu, Node
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.inventory.parsing import Inventory, read_inventory
from gpufleet.inventory.schema import CardEntry, NodeEntry

_FIELDS = {
    "host": "host",
    "cpus": "declared_cpus",
    "ram_mb": "declared_ram_mb",
    "max_adapters": "slots",
    "labels": "labels",
    "notes": "notes",
}


def import_nodes(raw: bytes, by: User, dry_run: bool = False) -> schemas.ImportResult:
    """Add or update the nodes that the file names. A dry run does the same work, and rolls it back."""
    inventory = read_inventory(raw)
    result = schemas.ImportResult(
        applied=not dry_run, created=[], updated={}, unchanged=[], notes=inventory.notes
    )
    with exclusive():
        nodes = {node.name.lower(): node for node in Node.objects.prefetch_related("gpus")}
        _check_uuids(inventory, nodes)
        for entry in inventory.entries.values():
            node = nodes.get(entry.name.lower())
            changes = _apply(node or Node(name=entry.name), entry, by)
            if node is None:
                result.created.append(entry.name)
            elif changes:
                result.updated[node.name] = changes
            else:
                result.unchanged.append(node.name)
        if result.created or result.updated:
            invalidation.touch_all()
        transaction.set_rollback(dry_run)
    return result


def _check_uuids(inventory: Inventory, nodes: dict[str, Node]) -> None:
    redefined = {
        entry.name.lower() for entry in inventory.entries.values() if "gpus" in entry.model_fields_set
    }
    taken = {
        gpu.uuid.lower(): node.name
        for name, node in nodes.items()
        if name not in redefined and not node.retired_at
        for gpu in node.gpus.all()
        if gpu.uuid and not gpu.missing
    }
    problems = [
        (where, f"the GPU UUID {card.uuid} belongs to {owner}; correct it, or import that node too")
        for where, entry in inventory.entries.items()
        for card in entry.gpus
        if (owner := taken.get(card.uuid.lower()))
    ]
    if problems:
        raise InvalidInput(*problems)


def _apply(node: Node, entry: NodeEntry, by: User) -> list[str]:
    """Update the node from its entry, and return the changes in words."""
    before, is_new = entry_of(node), node.pk is None
    changes = ["back from retirement"] if node.retired_at else []
    for key in (key for key in _FIELDS if key in entry.model_fields_set):
        old, new = getattr(before, key), getattr(entry, key)
        if old != new:
            changes.append(f"{key}: {old or 'none'} -> {new or 'none'}")
            setattr(node, _FIELDS[key], new)
    cards = [_merged(card, before.gpus[at : at + 1]) for at, card in enumerate(entry.gpus)]
    cards_differ = (
        "gpus" in entry.model_fields_set and cards != before.gpus and bool(cards or _declared(node))
    )
    if cards_differ:
        changes.append(f"gpus: {_describe(before.gpus)} -> {_describe(cards)}")
    if changes or is_new:
        node.retired_at = None
        node.save()
        node.note("Imported" if is_new else f"Changed by an import: {'; '.join(changes)}", by)
    if cards_differ:
        _declare(node, cards)
    return changes


def _declared(node: Node) -> list[Gpu]:
    return [gpu for gpu in node.gpus.all() if not gpu.found] if node.pk else []


def _merged(card: CardEntry, before: list[CardEntry]) -> CardEntry:
    """Fill in the card's share and speed from its earlier entry, where the file gives none."""
    unset = [key for key in ("usable_share", "speed") if getattr(card, key) is None]
    kept = {key: getattr(old, key) for old in before for key in unset}
    return CardEntry(**{**card.model_dump(), **kept})


def _declare(node: Node, cards: list[CardEntry]) -> None:
    """Replace the node's declared cards, and copy their settings to the matching found cards."""
    cordons = {gpu.index: gpu.cordon_reason for gpu in _declared(node)}
    Gpu.objects.filter(node=node, found=False).delete()
    Gpu.objects.bulk_create(
        Gpu(
            node=node,
            index=index,
            uuid=card.uuid,
            type=card.type,
            vram_total_mb=card.vram_mb,
            unified=card.memory_type == "unified",
            usable_share=card.usable_share,
            speed=card.speed,
            cordon_reason=cordons.get(index, ""),
        )
        for index, card in enumerate(cards)
    )
    if node.cards_found and cards:
        for card, found in cards_of(Node.objects.get(pk=node.pk)):
            found.usable_share = card.usable_share or found.usable_share
            found.speed = card.speed or found.speed
            found.save(update_fields=["usable_share", "speed"])


def _describe(cards: list[CardEntry]) -> str:
    kinds = [
        " ".join(f"{key}={value}" for key, value in card.model_dump(exclude_defaults=True).items())
        for card in cards
    ]
    return ", ".join(f"{kinds.count(kind)} x ({kind})" for kind in dict.fromkeys(kinds)) or "none"
