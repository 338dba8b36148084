"""Updating the inventory from a file, all or nothing."""

from django.db import transaction

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core import changes
from fleet.core.locking import exclusive
from fleet.inventory import card_settings, invalidation, node_settings
from fleet.inventory.models import Node
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.inventory.parsing import MAX_PROBLEMS, Inventory, read_inventory
from gpufleet.inventory.schema import LONGEST_NOTES

_NAMES_LISTED = 5


def import_nodes(raw: bytes, by: User, dry_run: bool = False) -> schemas.ImportResult:
    """Add or update the nodes that the file names. A dry run does the same work, and rolls it back."""
    stored_notes = Node.objects.exclude(notes="").values_list("name", "notes")
    inventory = read_inventory(raw, {name.lower(): notes for name, notes in stored_notes})
    result = schemas.ImportResult(applied=not dry_run, created=[], updated={}, unchanged=[], notes=[])
    with exclusive():
        rows = Node.objects.select_related("owner").prefetch_related("gpus")
        nodes = {node.name.lower(): node for node in rows}
        result.notes = inventory.notes + _about_blanks(inventory, nodes)
        problems = _taken_uuids(inventory, nodes)
        claimed = {card.uuid.lower() for entry in inventory.entries.values() for card in entry.gpus}
        for where, entry in inventory.entries.items():
            node = nodes.get(entry.name.lower()) or Node(name=entry.name)
            try:
                _apply(node, inventory, where, claimed, by, result)
            except InvalidInput as error:
                problems += [(where, f"{key}: {what}") for key, what in error.problems]
        if problems:
            raise InvalidInput(*problems[:MAX_PROBLEMS])
        if result.created or result.updated:
            invalidation.touch_all()
        else:
            audit.record(by, "Imported an inventory file, which changed nothing")
        transaction.set_rollback(dry_run)
    return result


def _taken_uuids(inventory: Inventory, nodes: dict[str, Node]) -> list[tuple[str, str]]:
    entries = inventory.entries.values()
    taken = card_settings.uuid_owners({one.name.lower() for one in entries if "gpus" in one.model_fields_set})
    return [
        (where, f"the GPU UUID {card.uuid} belongs to {owner}; correct it, or import that node too")
        for where, entry in inventory.entries.items()
        for card in entry.gpus
        if (owner := taken.get(card.uuid.lower()))
    ]


def _about_blanks(inventory: Inventory, nodes: dict[str, Node]) -> list[str]:
    """Say which settings stay although the file has them empty, as that may have been meant to clear them."""
    kept: dict[str, list[str]] = {}
    for where, entry in inventory.entries.items():
        if node := nodes.get(entry.name.lower()):
            values = node_settings.values_of(node) | {"max_adapters": node.slots}
            cards = card_settings.entries_of(node)
            values |= {key: any(getattr(card, key) for card in cards) for key in card_settings.SETTINGS}
            for key in filter(values.get, inventory.blanks[where]):
                kept.setdefault(key, []).append(node.name)
    return [
        f"An empty {key} leaves that of {', '.join(names[:_NAMES_LISTED])}"
        f"{' and others' * (len(names) > _NAMES_LISTED)} as it is. To clear it, write "
        + ('none in a table, or "" in YAML.' if key in ("host", "notes") else "none.")
        for key, names in kept.items()
    ]


def _apply(
    node: Node, inventory: Inventory, where: str, claimed: set[str], by: User, result: schemas.ImportResult
) -> None:
    """Update a node from its entry, and add what happened to `result`."""
    entry, is_new = inventory.entries[where], node.pk is None
    values = node_settings.given_in(entry)
    if "max_adapters" in entry.model_fields_set:
        values["slots"] = entry.max_adapters
    elif is_new and where in inventory.one_slot:
        values["slots"] = 1
    notes = values.get("notes", node_settings.values_of(node)["notes"])
    if lines := [line for line in inventory.noted[where] if line not in notes.splitlines()]:
        values["notes"] = "\n".join([*lines, notes]).strip()
        if len(values["notes"]) > LONGEST_NOTES:
            raise InvalidInput(("notes", f"would pass {LONGEST_NOTES:,} characters; shorten them"))
    said = ["back from retirement"] * bool(node.retired_at) + node_settings.assign(node, values)
    if said or is_new:
        node.retired_at = None
        node.save()
    if "gpus" in entry.model_fields_set:
        said += card_settings.declare(node, entry.gpus, claimed)
    if is_new:
        result.created.append(node.name)
        result.values[node.name] = _described(node, card_settings.describe(entry.gpus))
        node.note(f"Imported: {'; '.join(result.values[node.name])}", by)
    elif said:
        result.updated[node.name] = said
        node.note(f"Changed by an import: {'; '.join(said)}", by)
    else:
        result.unchanged.append(node.name)


def _described(node: Node, cards: str) -> list[str]:
    values = node_settings.in_words(node) | {"job slots": node.slots or "unlimited"}
    return [*(changes.listed({title: value}) for title, value in values.items() if value), f"cards {cards}"]
