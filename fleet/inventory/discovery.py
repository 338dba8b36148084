"""Recording a worker's reading. Nothing here touches a field that an admin sets."""

from collections.abc import Sequence
from typing import Any

from django.utils import timezone

from fleet.core import notify, sql
from fleet.inventory import history, invalidation, power_log
from fleet.inventory.declared_vs_found import pair_up
from fleet.inventory.models import Gpu, Node
from gpufleet import wire

_REPLAN_STEP_MB = 256
_IDENTITY = ("uuid", "index", "type", "unified", "mig_parent", "simulated", "vram_total_mb")


def is_routine(node: Node, machine: str, facts: wire.HostFacts | None, reading: wire.HostReading) -> bool:
    """Tell whether a reading changes only numbers: the same host and cards, as idle as they were."""
    return (
        node.online
        and machine == node.machine
        and (facts is None or facts.model_dump() == node.facts)
        and _hardware_in(_as_stored(reading)) == _hardware_in(node.reading)
        and not _changes_idleness(node, reading)
    )


def record_routine(node: Node, reading: wire.HostReading) -> bool:
    """Store a routine reading. Return False if the node has since gone offline or been revoked."""
    same = {name: getattr(node, name) for name in ("pk", "credential_digest", "machine")}
    return _store(node, same | {"online": True}, reading)


def record(node: Node, machine: str, facts: wire.HostFacts | None, reading: wire.HostReading) -> None:
    """Store any reading, and update the node's cards by it. Call under the lock, with a fresh `node`."""
    if not is_routine(node, machine, facts, reading):
        invalidation.touch(node.pk, plan=True)
        if reading.cards is not None:
            _match_cards(node, reading.cards, reading.withheld)
    if not node.online:
        node.note("Came online.")
    if reading.problem and reading.problem != node.reading.get("problem"):
        node.note(reading.problem)
    if facts and facts.training.cards.keys() != node.facts.get("training", {}).get("cards", {}).keys():
        node.note(f"torch fails on {len(facts.training.cards) or 'none'} of its cards.")
    found = node.cards_found or reading.cards is not None
    told = facts.model_dump() if facts else node.facts
    _store(node, {"pk": node.pk}, reading, machine=machine, facts=told, online=True, cards_found=found)


def _store(node: Node, where: dict[str, Any], reading: wire.HostReading, **fields: Any) -> bool:
    new, now = _as_stored(reading), timezone.now()
    if not sql.update(Node, where, False, reading=new, last_seen_at=now, **fields):
        return False
    history.add(node.pk, reading)
    power_log.add(node, now)
    notify.changed("nodes", f"node.{node.pk}")
    if _room(new) != _room(node.reading):
        invalidation.touch(node.pk, plan=True)
    return True


def _as_stored(reading: wire.HostReading) -> dict[str, Any]:
    return reading.model_dump(mode="json", exclude_defaults=True)


def _hardware_in(reading: dict[str, Any]) -> object:
    cards = reading.get("cards")
    return reading.get("problem"), cards and [[card.get(key) for key in _IDENTITY] for card in cards]


def _room(reading: dict[str, Any]) -> object:
    """Return the part of a reading that is worth a new plan at once: faults, and others' use of memory."""
    return [
        (card.get("problem"), ((card.get("vram_used_mb") or 0) - _ours_mb(card)) // _REPLAN_STEP_MB)
        for card in reading.get("cards") or ()
    ]


def _ours_mb(card: dict[str, Any]) -> int:
    return sum(process["vram_mb"] or 0 for process in card.get("processes", ()) if process.get("launch"))


def _changes_idleness(node: Node, reading: wire.HostReading) -> bool:
    """Tell whether a reserved card has fallen idle, or become busy again."""
    idle = {card.uuid for card in reading.cards or () if _is_idle(card)}
    earlier = node.reading.get("cards") or ()
    was = any(card.get("utilization_pct", 100) < wire.IDLE_BELOW_PCT for card in earlier)
    return bool(idle or was) and any(
        bool(since) != (uuid in idle and booked > 0) for uuid, booked, since in _bookings(node)
    )


@invalidation.once_per_revision
def _bookings(node: Node) -> list[Sequence[Any]]:
    return sql.values(Gpu, "uuid", "booked_ppm", "idle_since", node=node.pk, missing=False)


def _is_idle(card: wire.CardReading) -> bool:
    return card.utilization_pct is not None and card.utilization_pct < wire.IDLE_BELOW_PCT


def _match_cards(node: Node, cards: list[wire.CardReading], withheld: list[str]) -> None:
    """Bring the found cards in line with the reading."""
    gpus = list(node.gpus.all())
    known = {gpu.uuid: gpu for gpu in gpus if gpu.found}
    _name_lost_cards(cards, known)
    listed = {card.uuid: card for card in cards}
    new = [Gpu(node=node, found=True, uuid=uuid) for uuid in listed if uuid not in known]
    for gpu in [*known.values(), *new]:
        fields = _listed(gpu, listed[gpu.uuid]) if gpu.uuid in listed else _unlisted(gpu, cards, known)
        fields |= {"removed": True} if gpu.uuid in withheld else {}
        if any(getattr(gpu, name) != value for name, value in fields.items()):
            for name, value in fields.items():
                setattr(gpu, name, value)
            if gpu.pk:
                gpu.save(update_fields=list(fields))
    for declared, gpu in pair_up([gpu for gpu in gpus if not gpu.found], new):
        for name in ("usable_share", "speed", "cordon_reason", "cordoned_by_owner"):
            setattr(gpu, name, getattr(declared, name))
    Gpu.objects.bulk_create(new)


def _name_lost_cards(cards: list[wire.CardReading], known: dict[str, Gpu]) -> None:
    """Give a lost card, which reports no UUID, that of the card that was last at its index."""
    speaking = {card.uuid for card in cards}
    for card in [card for card in cards if not card.uuid]:
        silent = [gpu for gpu in known.values() if not gpu.removed and gpu.uuid not in speaking]
        last = next((gpu for gpu in silent if gpu.index == card.index), None)
        card.uuid = last.uuid if last else f"unknown-{card.index}"


def _listed(gpu: Gpu, card: wire.CardReading) -> dict[str, object]:
    """Return the fields of a card that the driver lists."""
    idle = bool(gpu.booked_ppm) and _is_idle(card)
    fields: dict[str, object] = {"index": card.index, "missing": False, "removed": False}
    fields["idle_since"] = (gpu.idle_since or timezone.now()) if idle else None
    fields["type"] = card.type or gpu.type or "unknown"
    if card.type:
        fields |= {"unified": card.unified, "mig_parent": card.mig_parent, "simulated": card.simulated}
    if card.vram_total_mb:
        fields["vram_total_mb"] = card.vram_total_mb
    return fields


def _unlisted(gpu: Gpu, cards: list[wire.CardReading], known: dict[str, Gpu]) -> dict[str, object]:
    """Return the fields of a vanished card: a fault, unless it was a slice, simulated or replaced."""
    replaced = any(
        card.mig_parent == gpu.uuid or (card.index == gpu.index and card.uuid not in known) for card in cards
    )
    gone = gpu.removed or replaced or gpu.simulated or bool(gpu.mig_parent) or gpu.uuid.startswith("unknown-")
    return {"missing": True, "removed": gone}
