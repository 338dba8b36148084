"""Sizes and durations, as people write and read them."""

import math
import re

MIB = 1024**2
MAX_SIZE_MB = 1024**3
MAX_DURATION_S = 10 * 365 * 86400

_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15})"
_SIZE_MB = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_PART = rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"


def parse_size(value: object) -> int:
    """Parse a size into MiB, rounded up. G, GB and GiB all mean 1024^3."""
    text = str(value).strip()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit, so it is ambiguous; write {text}GiB or {text}MiB")
    match = re.fullmatch(rf"({_NUMBER})\s*([kmgt])i?b?", text.lower())
    if not match:
        raise ValueError(f"{text!r:.60} is not a size; write a positive number and a unit, such as 8GiB")
    size_mb = math.ceil(float(match[1]) * _SIZE_MB[match[2]])
    if not 0 < size_mb <= MAX_SIZE_MB:
        raise ValueError(f"{text} is out of range; give a size between 1MiB and 1024TiB")
    return size_mb


def parse_duration(value: object) -> float:
    """Parse forms such as 90s, 1h30m, 2d, 01:30:00 and 2-00:00:00 into seconds."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{text} has no unit, so it is ambiguous; write {text}s, {text}m or {text}h")
    if clock := re.fullmatch(r"([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])", text):
        seconds = float(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    elif days := re.fullmatch(r"([0-9]{1,5})-([0-9]{1,2})(?::([0-5][0-9]))?(?::([0-5][0-9]))?", text):
        seconds = float(sum(int(n or 0) * s for n, s in zip(days.groups(), _SECONDS.values(), strict=True)))
    elif len(text) <= 60 and re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_DURATION_PART, text))
    else:
        raise ValueError(f"{text!r:.60} is not a duration; write one such as 90s, 45m or 1h30m")
    if seconds > MAX_DURATION_S:
        raise ValueError(f"{text} is over ten years; give a shorter time")
    return seconds


def exact_size(size_mb: int) -> str:
    """Write a size so that `parse_size` reads it back unchanged."""
    return f"{size_mb // 1024}GiB" if size_mb % 1024 == 0 else f"{size_mb}MiB"


def exact_duration(seconds: float) -> str:
    """Write a duration so that `parse_duration` reads it back unchanged, to the millisecond."""
    for unit, length in _SECONDS.items():
        if seconds and seconds % length == 0:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"


def show_size(size_mb: float | None) -> str:
    if size_mb is None:
        return "unknown"
    if size_mb < 1024:
        return f"{size_mb:.0f} MiB"
    return f"{size_mb / 1024:.1f}".removesuffix(".0") + " GiB"


def show_bytes(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    return f"{count / 1024:.0f} KiB" if count < MIB else show_size(count / MIB)


def show_duration(seconds: float) -> str:
    whole = max(0, round(seconds))
    if whole < 90:
        return f"{whole} s"
    if whole < 90 * 60:
        return f"{round(whole / 60)} min"
    amount, unit = (whole / 3600, "h") if whole < 48 * 3600 else (whole / 86400, "d")
    return f"{amount:.1f}".removesuffix(".0") + f" {unit}"


def show_range(p50_s: float | None, p90_s: float | None) -> str:
    """Write an estimate as a range, such as "4 to 7 min"."""
    if p50_s is None:
        return "unknown"
    low, high = show_duration(p50_s), show_duration(max(p50_s, p90_s or 0))
    if low == high:
        return low
    return f"{low.split()[0] if low.split()[1] == high.split()[1] else low} to {high}"
