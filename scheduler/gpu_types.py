"""GPU types: their names, speeds and memory sizes."""

import math
import re
from functools import lru_cache

CPU_SPEED = 0.01
UNKNOWN_SPEED = 0.5
DISCRETE_SHARE = 0.85
UNIFIED_SHARE = 0.60

# Rough training throughput against an RTX 4090. These are starting points, not measurements:
# admins override them, and `refine_speeds` corrects them from runs.
_SPEEDS = {
    "gb300": 5.0, "b300": 4.8, "gb200": 4.6, "b200": 4.2, "b100": 3.4, "gh200": 2.3, "h200": 2.3,
    "h100": 2.0, "h100-pcie": 1.6, "h100-nvl": 1.8, "h800": 1.9, "h20": 0.8,
    "a100": 1.2, "a800": 1.2, "a40": 0.6, "a30": 0.6, "a10": 0.45, "a10g": 0.42, "a16": 0.1, "a2": 0.09,
    "l40s": 1.1, "l40": 0.9, "l20": 0.6, "l4": 0.33,
    "v100": 0.45, "v100s": 0.5, "t4": 0.2, "p100": 0.18, "p40": 0.13, "p4": 0.07, "k80": 0.05,
    "pro-6000": 1.7, "pro-5000": 1.1, "pro-4500": 0.8, "pro-4000": 0.6,
    "6000-ada": 1.05, "5880-ada": 0.9, "5000-ada": 0.75, "4500-ada": 0.5, "4000-ada": 0.38, "2000-ada": 0.2,
    "a6000": 0.65, "a5500": 0.58, "a5000": 0.5, "a4500": 0.43, "a4000": 0.35, "a2000": 0.16,
    "rtx-8000": 0.4, "rtx-6000": 0.4, "rtx-5000": 0.28, "rtx-4000": 0.19, "titan-rtx": 0.4, "titan-v": 0.38,
    "5090": 1.4, "5080": 0.85, "5070-ti": 0.7, "5070": 0.52, "5060-ti": 0.38, "5060": 0.31,
    "4090": 1.0, "4080": 0.72, "4070-ti": 0.56, "4070": 0.45, "4060-ti": 0.32, "4060": 0.24,
    "3090-ti": 0.6, "3090": 0.55, "3080-ti": 0.52, "3080": 0.45, "3070": 0.32, "3060-ti": 0.27, "3060": 0.21,
    "2080-ti": 0.32, "2080": 0.25, "2070": 0.2, "2060": 0.16, "1080-ti": 0.14, "1080": 0.1, "1660": 0.08,
    "gb10": 0.4, "thor": 0.3, "orin": 0.06, "orin-nano": 0.03, "xavier": 0.03, "nano": 0.02, "tegra-x1": 0.02,
    "cpu": CPU_SPEED,
}  # fmt: skip
# Dense bf16 products on an RTX 4090. Training gains less than those do from one card to the next, as it also
# waits for memory. This power of the ratio fits the table to the cards' rated TFLOP/s.
_REFERENCE_TFLOPS, _TFLOPS_POWER = 165.0, 2 / 3
_LAPTOP_FACTOR = 0.6
_BRANDS = frozenset({"nvidia", "geforce", "tesla", "quadro", "generation", "gpu", "nvgpu"})
_MIG_PROFILE = re.compile(r"(?<![a-z0-9])(\d)g\.\d+gb")
_SOLD_SIZES_GIB = (4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 192)
# ECC and firmware hide up to this much of the size on the box: a 24 GB L4 reports 22,731 MiB.
_HIDDEN_SHARE = 0.08


@lru_cache(maxsize=4096)
def canonical_type(name: str) -> str:
    """Shorten a card's name: "NVIDIA GeForce RTX 4090" gives "rtx-4090"."""
    text = re.sub(r"\b(rtx|gtx)(?=a?\d)", r"\1 ", name.lower().replace("_", " "))
    text = re.sub(r"(?<=\d)(ti|super)\b", r" \1", text)
    text = re.sub(r"\b([a-z]\d+)m(\d\d)\b", r"\1 \2gb", text)
    words = re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", text)
    return "-".join(word for word in words if word not in _BRANDS) or "unknown"


@lru_cache(maxsize=16384)
def _names(wanted: str, card_type: str) -> bool:
    """Return whether every word of `wanted` is in the card's type."""
    words = set(canonical_type(card_type).split("-"))
    if words & {"orin", "xavier", "thor", "tegra"}:
        words.add("jetson")
    return words.issuperset(canonical_type(wanted).split("-"))


def type_matches(card_type: str, gpu_types: tuple[str, ...] | list[str]) -> bool:
    """Return whether `gpu_types` is empty or the card has every word of one: a10 is not an a100."""
    return not gpu_types or any(_names(wanted, card_type) for wanted in gpu_types)


@lru_cache(maxsize=4096)
def is_mig(card_type: str) -> bool:
    return _MIG_PROFILE.search(card_type.lower()) is not None


@lru_cache(maxsize=4096)
def table_speed(card_type: str) -> float:
    """Look up the speed relative to an RTX 4090: 0.5 if unknown, and its share for a MIG slice."""
    known = [model for model in _SPEEDS if _names(model, card_type)]
    model = max(known, key=lambda name: name.count("-"), default=None)
    speed = _SPEEDS[model] if model else UNKNOWN_SPEED
    if profile := _MIG_PROFILE.search(card_type.lower()):
        speed *= int(profile[1]) / (4 if model == "a30" else 7)
    if model and _names("laptop", card_type):
        speed *= _LAPTOP_FACTOR
    return round(speed, 3)


def speed_from_tflops(tflops: float) -> float:
    """Convert a card's measured rate of dense matrix products to a speed on the table's scale."""
    return min(max(float(f"{(tflops / _REFERENCE_TFLOPS) ** _TFLOPS_POWER:.3g}"), 0.001), 1000)


def tflops_from_speed(speed: float) -> float:
    return float(_REFERENCE_TFLOPS * speed ** (1 / _TFLOPS_POWER))


def default_usable_mb(total_mb: int | None, unified: bool = False) -> int | None:
    """Return what shares may add up to: 85% of a discrete card, 60% of unified memory."""
    if total_mb is None:
        return None
    return int(total_mb * (UNIFIED_SHARE if unified else DISCRETE_SHARE))


def nominal_mb(total_mb: int) -> int:
    """Return the size that a card is sold as: 24 GiB for one that reports 24,564 or 23,028 MiB."""
    for size in _SOLD_SIZES_GIB:
        if size * 1024 * (1 - _HIDDEN_SHARE) <= total_mb <= size * 1024:
            return size * 1024
    return math.ceil(total_mb / 1024) * 1024
