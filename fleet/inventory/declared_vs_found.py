"""Comparing the hardware that an admin declared with what a worker found."""

from collections import Counter

from fleet.inventory.models import Gpu, Node
from gpufleet.units import show_size
from scheduler import canonical_type, type_matches

# Kernels and drivers keep some memory for themselves, so found sizes fall a little short of sold ones.
SIZE_TOLERANCE = 0.1


def pair_up(declared: list[Gpu], found: list[Gpu]) -> list[tuple[Gpu, Gpu]]:
    """Pair each declared card with the found one it stands for: by UUID, and the rest by type, in order."""
    by_uuid = {gpu.uuid.lower(): gpu for gpu in found}
    pairs = [(card, by_uuid.pop(card.uuid.lower())) for card in declared if card.uuid.lower() in by_uuid]
    paired = {id(card) for card, _ in pairs}
    for card in (card for card in declared if id(card) not in paired):
        if uuid := next((uuid for uuid, gpu in by_uuid.items() if _same_type(card, gpu)), None):
            pairs.append((card, by_uuid.pop(uuid)))
    return pairs


def _same_type(declared: Gpu, found: Gpu) -> bool:
    return is_same_type(declared.type, found.type)


def is_same_type(one: str, other: str) -> bool:
    return type_matches(one, [other]) or type_matches(other, [one])


def differences(node: Node, gpus: list[Gpu]) -> list[str]:
    found_cpus, found_ram_mb = node.reading.get("cpus"), node.reading.get("ram_total_mb")
    said = []
    if node.declared_cpus and found_cpus and node.declared_cpus != found_cpus:
        said.append(f"{node.declared_cpus:g} CPUs declared, {found_cpus:g} found")
    if _sizes_differ(node.declared_ram_mb, found_ram_mb):
        said.append(f"{show_size(node.declared_ram_mb)} of RAM declared, {show_size(found_ram_mb)} found")
    declared = [gpu for gpu in gpus if not gpu.found]
    found = [gpu for gpu in gpus if gpu.found and not gpu.missing]
    if not (declared and node.cards_found):
        return said
    pairs = pair_up(declared, found)
    if not len(pairs) == len(declared) == len(found) or not all(_same_type(*pair) for pair in pairs):
        said.append(f"{_count(declared)} declared, {_count(found)} found")
    for card, gpu in pairs:
        if _sizes_differ(card.vram_total_mb, gpu.vram_total_mb):
            sizes = f"{show_size(card.vram_total_mb)} declared, {show_size(gpu.vram_total_mb)} found"
            said.append(f"card {gpu.index}: {sizes}")
    return said


def _sizes_differ(declared_mb: int | None, found_mb: int | None) -> bool:
    return bool(declared_mb and found_mb and abs(found_mb / declared_mb - 1) > SIZE_TOLERANCE)


def _count(gpus: list[Gpu]) -> str:
    types = Counter(canonical_type(gpu.type) for gpu in gpus)
    return " and ".join(f"{count} x {name}" for name, count in types.items()) or "no cards"
