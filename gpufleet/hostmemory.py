"""How much host memory a new job could really get."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpufleet.cgroupfs import own_group
from gpufleet.units import MIB

# cgroup v1 writes "no limit" as the largest multiple of the page size.
_NO_LIMIT_FROM = 2**62


@dataclass(frozen=True)
class Memory:
    total_mb: int | None = None
    available_mb: int | None = None
    free_mb: int | None = None
    problem: str = ""


class _Unreadable(Exception):
    pass


def read_memory(root: Path = Path("/")) -> Memory:
    """Read the host's memory. Available is the least of MemAvailable and the room under each cgroup."""
    total_mb = None
    try:
        info = _meminfo(root / "proc/meminfo", "MemTotal", "MemAvailable", "MemFree")
        total_mb = info["MemTotal"] // MIB
        limits = _limits(root)
        return Memory(
            total_mb=min([info["MemTotal"], *(limit for limit, _ in limits)]) // MIB,
            available_mb=min([info["MemAvailable"], *(room for _, room in limits)]) // MIB,
            free_mb=_free_on_every_node(root, info["MemFree"]) // MIB,
        )
    except _Unreadable as error:
        return Memory(total_mb, problem=f"Its available RAM is unknown: {error}.")


def _limits(root: Path) -> list[tuple[int, int]]:
    """List each cgroup limit above this process, with the room left under it."""
    group = own_group("memory", root)
    if group is None:
        return []
    found = []
    for folder in group.with_ancestors:
        file = folder / ("memory.max" if group.version == 2 else "memory.limit_in_bytes")
        if not file.exists() or (text := _text(file)) == "max":
            continue
        if (limit := _number(file, text)) >= _NO_LIMIT_FROM:
            continue
        if group.version == 2:
            found.append((limit, _room_v2(folder, limit)))
        else:
            found.append((limit, max(0, limit - _number(folder / "memory.usage_in_bytes"))))
    return found


def _room_v2(folder: Path, limit: int) -> int:
    """Return the room under a limit, counting clean page cache less a little that will be wanted back."""
    current = _number(folder / "memory.current")
    lines = re.findall(r"^(\w+) ([0-9]+)$", _text(folder / "memory.stat"), re.MULTILINE)
    stat = {key: int(value) for key, value in lines}
    # `file` includes shared memory, such as data loaders' batches, which can't be dropped.
    cache = min(
        stat["file"] - stat.get("shmem", 0) if "file" in stat else stat.get("inactive_file", 0), current
    )
    clean = max(0, cache - stat.get("file_dirty", 0) - stat.get("file_writeback", 0))
    return max(0, limit - current + clean - min(clean // 2, limit // 64))


def _free_on_every_node(root: Path, free: int) -> int:
    """Return the free memory that can be spread evenly over the NUMA nodes."""
    try:
        files = (root / "sys/devices/system/node").glob("node*/meminfo")
        nodes = [info for file in files if (info := _meminfo(file, "MemTotal", "MemFree"))["MemTotal"]]
    except _Unreadable:
        return free
    return min(free, len(nodes) * min(node["MemFree"] for node in nodes)) if nodes else free


def _meminfo(file: Path, *keys: str) -> dict[str, int]:
    info = {key: int(kb) * 1024 for key, kb in re.findall(r"(Mem\w+):\s+([0-9]+) kB", _text(file))}
    if missing := [key for key in keys if key not in info]:
        raise _Unreadable(f"{file} has no {missing[0]}")
    return info


def _text(file: Path) -> str:
    try:
        with open(file, "rb", buffering=0) as opened:
            return opened.read().decode(errors="replace").strip()
    except OSError as error:
        raise _Unreadable(f"{file} can't be read ({error.strerror})") from None


def _number(file: Path, text: str | None = None) -> int:
    text = _text(file) if text is None else text
    if not re.fullmatch("[0-9]+", text):
        raise _Unreadable(f"{file} holds {text!r:.30}, not a number of bytes")
    return int(text)
