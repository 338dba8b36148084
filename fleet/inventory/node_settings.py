"""Changing what an admin sets on a node. Requests, imports and the Django admin share these rules."""

from typing import Any

from fleet.accounts.models import User
from fleet.core import changes
from fleet.core.errors import Forbidden
from fleet.inventory import card_settings
from fleet.inventory.models import Node
from gpufleet.errors import InvalidInput
from gpufleet.inventory.changes import NodeChanges
from gpufleet.inventory.schema import MOST_LABELS, NodeSettings, plain_notes

# Each setting's key in a request or a file, with its field of the model.
FIELDS = {
    "host": "host",
    "cpus": "declared_cpus",
    "ram_mb": "declared_ram_mb",
    "slots": "slots",
    "labels": "labels",
    "trust_everyone": "trust_everyone",
    "owner": "owner",
    "hours": "hours",
    "time_zone": "time_zone",
    "notes": "notes",
}
OWNERS_KEYS = {"hours", "time_zone"}


def values_of(node: Node) -> dict[str, Any]:
    """Return a node's settings by key, as a request would give them."""
    values = {key: getattr(node, name) for key, name in FIELDS.items()}
    return values | {"owner": node.owner.username if node.owner else "", "notes": plain_notes(node.notes)}


def given_in(settings: NodeSettings) -> dict[str, Any]:
    """Return the settings that a request or an entry names, by key."""
    return {key: getattr(settings, key) for key in FIELDS if key in settings.model_fields_set}


def in_words(node: Node) -> dict[str, Any]:
    """Return a node's settings by the names that people read."""
    values = values_of(node) | {"cpus": node.declared_cpus and str(node.declared_cpus).removesuffix(".0")}
    return {_title(key): value for key, value in values.items()}


def _title(key: str) -> str:
    return str(Node._meta.get_field(FIELDS[key]).verbose_name)  # type: ignore[union-attr]


def assign(node: Node, values: dict[str, Any]) -> list[str]:
    """Give a node these settings without saving it. Return the changes in words."""
    before = in_words(node)
    for key, value in values.items():
        setattr(node, FIELDS[key], _person_named(value) if key == "owner" else value)
    said = (changes.between(before, {title: value}) for title, value in in_words(node).items())
    return list(filter(None, said))


def _person_named(name: str) -> User | None:
    people = User.objects.all()
    found = name and (people.filter(username=name).first() or people.filter(username__iexact=name).first())
    if not found and name.lower() not in ("", "none"):
        raise InvalidInput(("owner", f"there is no person {name!r:.70}; `gpufleet users` lists them"))
    return found or None


def change(node: Node, by: User, asked: NodeChanges) -> list[str]:
    """Apply a request to a node and its cards, and return the changes in words. The caller saves the node."""
    keys = asked.model_fields_set & set(NodeChanges.model_fields)
    if not by.is_superuser and (others := sorted(keys - OWNERS_KEYS)):
        raise Forbidden(f"An owner may set hours and time_zone. Ask an admin to set {', '.join(others)}.")
    values = given_in(asked)
    if asked.add_labels or asked.remove_labels:
        labels = values.get("labels", node.labels) | asked.add_labels
        values["labels"] = {key: value for key, value in labels.items() if key not in asked.remove_labels}
        if len(values["labels"]) > MOST_LABELS:
            raise InvalidInput(("add_labels", f"would give {node} over {MOST_LABELS} labels; remove some"))
    said = assign(node, values)
    if "gpus" in keys:
        said += card_settings.declare(node, asked.gpus, _checked_uuids(node, asked))
    if tuned := {key: getattr(asked, key) for key in card_settings.SETTINGS if key in keys}:
        said += card_settings.tune(node, asked.gpu, tuned)
    return said


def _checked_uuids(node: Node, asked: NodeChanges) -> set[str]:
    """Return the UUIDs that a request gives its cards, unless one of them is another card's."""
    owners, uuids = card_settings.uuid_owners([node.name.lower()]), set()
    for uuid in (card.uuid for card in asked.gpus if card.uuid):
        if uuid.lower() in owners or uuid.lower() in uuids:
            whose = owners.get(uuid.lower(), "another card in the list")
            raise InvalidInput(("gpus", f"the GPU UUID {uuid} belongs to {whose}; correct one of the two"))
        uuids.add(uuid.lower())
    return uuids
