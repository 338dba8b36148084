"""Taking in a worker's reading. Nothing here touches a field that an admin sets."""

from django.utils import timezone

from fleet import news
from fleet.inventory import history
from fleet.inventory.declared import pair_up
from fleet.inventory.models import Gpu, Node
from gpufleet import wire

IDLE_BELOW_PCT = 2
_NEWS_STEP_MB = 256


def record(node: Node, machine: str, facts: wire.HostFacts, reading: wire.HostReading) -> None:
    """Call under the lock, with a fresh `node`."""
    changed = not node.online or node.facts != facts.model_dump()
    if reading.cards is not None:
        changed |= _match_cards(node, reading.cards)
    new = reading.model_dump(mode="json", exclude_defaults=True)
    changed |= _room(new) != _room(node.reading)
    if not node.online:
        node.note("Came online.")
    if reading.problem and reading.problem != node.reading.get("problem"):
        node.note(reading.problem)
    node.machine, node.facts, node.reading = machine, facts.model_dump(), new
    node.online, node.last_seen_at = True, timezone.now()
    node.cards_found |= reading.cards is not None
    node.save(update_fields=["machine", "facts", "reading", "online", "last_seen_at", "cards_found"])
    history.add(node.pk, reading)
    news.changed("nodes", f"node.{node.pk}", plan=changed)


def _room(reading: dict[str, object]) -> object:
    """The part of a reading that is worth planning again for at once."""
    cards = reading.get("cards")
    return reading.get("problem"), [
        (card.get("problem"), (card.get("vram_used_mb") or 0) // _NEWS_STEP_MB)
        for card in (cards if isinstance(cards, list) else [])
    ]


def _match_cards(node: Node, cards: list[wire.CardReading]) -> bool:
    """Bring the found cards in line with the reading. True if any changed."""
    rows = list(node.gpus.all())
    known = {gpu.uuid: gpu for gpu in rows if gpu.found}
    _name_silent_cards(cards, known)
    listed = {card.uuid: card for card in cards}
    new = [Gpu(node=node, found=True, uuid=uuid) for uuid in listed if uuid not in known]
    changed = False
    for gpu in [*known.values(), *new]:
        fields = _listed(gpu, listed[gpu.uuid]) if gpu.uuid in listed else _unlisted(gpu, cards, known)
        if any(getattr(gpu, name) != value for name, value in fields.items()):
            changed = True
            for name, value in fields.items():
                setattr(gpu, name, value)
            if gpu.pk:
                gpu.save(update_fields=list(fields))
    for declared, gpu in pair_up([gpu for gpu in rows if not gpu.found], new):
        gpu.usable_share, gpu.speed, gpu.cordon_reason = (
            declared.usable_share,
            declared.speed,
            declared.cordon_reason,
        )
    Gpu.objects.bulk_create(new)
    return changed


def _name_silent_cards(cards: list[wire.CardReading], known: dict[str, Gpu]) -> None:
    """A lost card can't say who it is, so it is taken to be what last sat at its index."""
    speaking = {card.uuid for card in cards}
    for card in [card for card in cards if not card.uuid]:
        silent = [gpu for gpu in known.values() if not gpu.removed and gpu.uuid not in speaking]
        last = next((gpu for gpu in silent if gpu.index == card.index), None)
        card.uuid = last.uuid if last else f"unknown-{card.index}"


def _listed(gpu: Gpu, card: wire.CardReading) -> dict[str, object]:
    idle = bool(gpu.booked_ppm) and card.utilization_pct is not None and card.utilization_pct < IDLE_BELOW_PCT
    fields: dict[str, object] = {
        "index": card.index,
        "missing": False,
        "removed": False,
        "idle_since": (gpu.idle_since or timezone.now()) if idle else None,
        "type": card.type or gpu.type or "unknown",
    }
    if card.type:
        fields |= {"unified": card.unified, "mig_parent": card.mig_parent, "simulated": card.simulated}
    if card.vram_total_mb:
        fields["vram_total_mb"] = card.vram_total_mb
    return fields


def _unlisted(gpu: Gpu, cards: list[wire.CardReading], known: dict[str, Gpu]) -> dict[str, object]:
    """A real card that vanishes is a fault. Slices, pretend cards and replaced cards just go."""
    replaced = any(
        card.mig_parent == gpu.uuid or (card.index == gpu.index and card.uuid not in known) for card in cards
    )
    gone = gpu.removed or replaced or gpu.simulated or bool(gpu.mig_parent) or gpu.uuid.startswith("unknown-")
    return {"missing": True, "removed": gone}
