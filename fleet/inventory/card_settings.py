"""What an admin says about a node's cards: which it should have, and each one's usable share and speed."""

from collections.abc import Callable, Collection
from typing import Any

from fleet.core import changes
from fleet.inventory.declared_vs_found import is_same_type, pair_up
from fleet.inventory.models import Gpu, Node
from gpufleet.errors import InvalidInput
from gpufleet.inventory.schema import CardEntry

SETTINGS = ("usable_share", "speed")
_HARDWARE = ("uuid", "type", "vram_mb", "memory_type")
# How a listed card is recognised among the earlier ones, the surest way first.
_ALIKE: tuple[Callable[[CardEntry, CardEntry], bool], ...] = (
    lambda new, old: bool(new.uuid) and new.uuid.lower() == old.uuid.lower(),
    lambda new, old: new.type == old.type,
    lambda new, old: is_same_type(new.type, old.type),
    lambda new, old: True,
)


def cards_of(node: Node) -> list[tuple[Gpu, Gpu]]:
    """Return the declared cards, or else the found ones, each with the row that holds its settings."""
    rows = [gpu for gpu in node.gpus.all() if not gpu.removed] if node.pk else []
    declared, found = [gpu for gpu in rows if not gpu.found], [gpu for gpu in rows if gpu.found]
    stand_ins = {card.pk: gpu for card, gpu in pair_up(declared, found)}
    return [(card, stand_ins.get(card.pk, card)) for card in declared or found]


def entries_of(node: Node) -> list[CardEntry]:
    """Return the cards as a file lists them. They are not checked, as they are stored already."""
    return [
        CardEntry.model_construct(
            uuid=card.uuid,
            type=card.type,
            vram_mb=card.vram_total_mb,
            memory_type="unified" if card.unified else "discrete",
            usable_share=settings.usable_share,
            speed=settings.speed,
        )
        for card, settings in cards_of(node)
    ]


def cards_in_use(node: Node) -> list[Gpu]:
    """Return the cards that jobs are placed on: the found ones, or until then the declared ones."""
    return list(node.gpus.filter(found=node.cards_found, removed=False).order_by("index", "missing"))


def card_at(node: Node, index: int) -> Gpu:
    cards = cards_in_use(node)
    if card := next((card for card in cards if card.index == index), None):
        return card
    indices = ", ".join(str(card.index) for card in cards) or "none"
    raise InvalidInput(("gpu", f"{node} has no card {index}; its cards are {indices}"))


def tune(node: Node, index: int | None, values: dict[str, Any]) -> list[str]:
    """Set the usable share or speed of one card, or of all. Return the changes in words."""
    cards = cards_in_use(node) if index is None else [card_at(node, index)]
    if not cards:
        raise InvalidInput((next(iter(values)), f"{node} has no cards; leave that node out"))
    said, new = [], {key.replace("_", " "): value for key, value in values.items()}
    for card in cards:
        if change := changes.between({key.replace("_", " "): getattr(card, key) for key in values}, new):
            said.append(f"card {card.index}: {change}")
    declared = [card for card, found in cards_of(node) if found in cards]
    Gpu.objects.filter(pk__in=[card.pk for card in cards + declared]).update(**values)
    return said


def uuid_owners(redeclared: Collection[str]) -> dict[str, str]:
    """Return the name of each UUID's node, leaving out the nodes with these lower-case names."""
    cards = Gpu.objects.filter(node__retired_at=None, missing=False).exclude(uuid="")
    listed = cards.values_list("uuid", "node__name")
    return {uuid.lower(): name for uuid, name in listed if name.lower() not in redeclared}


def declare(node: Node, listed: list[CardEntry], claimed: Collection[str]) -> list[str]:
    """Replace a saved node's declared cards, and return the change in words.

    A card keeps what the list doesn't say about it, but for a UUID among those `claimed` by others.
    """
    before = entries_of(node)
    declared = [gpu for gpu in node.gpus.all() if not gpu.found]
    # A found card's UUID becomes a declared one only where the list gives it.
    not_kept = claimed if declared else {card.uuid.lower() for card in before}
    cards = [_merged(new, old, not_kept) for new, old in zip(listed, _earlier(listed, before), strict=True)]
    if list(map(vars, cards)) == list(map(vars, before)) or not (cards or declared):
        return []
    cordons = {
        gpu.index: {"cordon_reason": gpu.cordon_reason, "cordoned_by_owner": gpu.cordoned_by_owner}
        for gpu in declared
    }
    Gpu.objects.filter(node=node, found=False).delete()
    rows = Gpu.objects.bulk_create(
        Gpu(
            node=node,
            index=index,
            uuid=card.uuid,
            type=card.type,
            vram_total_mb=card.vram_mb,
            unified=card.memory_type == "unified",
            usable_share=card.usable_share,
            speed=card.speed,
            **cordons.get(index, {}),
        )
        for index, card in enumerate(cards)
    )
    for row, found in pair_up(rows, list(Gpu.objects.filter(node=node, found=True, removed=False))):
        given = [key for key in SETTINGS if getattr(row, key) or key in listed[row.index].model_fields_set]
        Gpu.objects.filter(pk=found.pk).update(**{key: getattr(row, key) for key in given})
    return [f"declared cards from {describe(before if declared else [])} to {describe(cards)}"]


def _earlier(listed: list[CardEntry], before: list[CardEntry]) -> list[CardEntry | None]:
    """Return, for each listed card, the earlier one that it stands for."""
    found: list[CardEntry | None] = [None] * len(listed)
    left = dict(enumerate(before))
    for alike in _ALIKE:
        for at, new in enumerate(listed):
            match = next((key for key, old in left.items() if not found[at] and alike(new, old)), None)
            if match is not None:
                found[at] = left.pop(match)
    return found


def _merged(new: CardEntry, old: CardEntry | None, uuids_not_kept: Collection[str]) -> CardEntry:
    if old is None:
        return new
    is_same_card = "type" not in new.model_fields_set or is_same_type(new.type, old.type)
    keys = {*SETTINGS, *_HARDWARE * is_same_card} - new.model_fields_set
    if old.uuid.lower() in uuids_not_kept:
        keys.discard("uuid")
    return new.model_copy(update={key: getattr(old, key) for key in keys})


def describe(cards: list[CardEntry]) -> str:
    kinds = [
        " ".join(f"{key}={value}" for key, value in card.model_dump(exclude_defaults=True).items())
        for card in cards
    ]
    return (
        ", ".join(f"{kinds.count(kind)} x ({kind or 'unknown'})" for kind in dict.fromkeys(kinds)) or "none"
    )
