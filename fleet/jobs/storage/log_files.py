"""A launch's log, set-up log and metrics file, kept as the bytes that the job wrote."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from uuid import UUID

from django.conf import settings

from fleet.core import blobs, disk
from gpufleet import logtext, schemas, wire
from gpufleet.files import sync_folder
from gpufleet.units import MIB

Stream = Literal["log", "setup", "metrics"]
STREAMS: tuple[Stream, ...] = ("log", "setup", "metrics")
SEARCHED_AT_ONCE = 32 * MIB
AROUND_A_MATCH = 1000


def path_of(launch: UUID, stream: Stream) -> Path:
    return Path(f"{settings.MEDIA_ROOT}/launches/{launch.hex[:2]}/{launch}.{stream}")


def size_of(launch: UUID, stream: Stream) -> int:
    try:
        return os.stat(path_of(launch, stream)).st_size
    except FileNotFoundError:
        return 0


def append(launch: UUID, stream: Stream, chunk: wire.Chunk, final: bool) -> tuple[int, bool]:
    """Append a chunk's new bytes, unless that would leave a gap. Return the size, and whether it grew.

    The file's size is the only record of how much has arrived. The worker keeps its copy until the launch
    has ended here, so only the `final` write has to reach the disk, and a full disk only delays the rest.
    """
    size = size_of(launch, stream)
    new = chunk.data[size - chunk.offset :] if chunk.offset <= size else b""
    # Logs may use half of the reserve, so that a disk that is full of files does not hide them.
    if len(new) > disk.room_bytes(spared=0.5) if new else not (final and size):
        return size, False
    try:
        if not size:
            path_of(launch, stream).parent.mkdir(parents=True, exist_ok=True)
        with open(
            os.open(path_of(launch, stream), os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0
        ) as file:
            written = os.pwrite(file.fileno(), new, size)
            if final:
                os.fsync(file.fileno())
                sync_folder(path_of(launch, stream).parent)
    except OSError as error:
        if error.errno not in disk.DISK_FULL or not new:
            raise
        return size, False
    return size + written, bool(written)


def read(launch: UUID, stream: Stream, offset: int, length: int) -> Iterator[bytes]:
    if length <= 0:
        return
    with open(path_of(launch, stream), "rb", buffering=0) as file:
        file.seek(offset)
        while length > 0 and (block := file.read(min(blobs.SENT_AT_ONCE, length))):
            length -= len(block)
            yield block


def tail(launch: UUID, stream: Stream, length: int) -> bytes:
    size = size_of(launch, stream)
    return b"".join(read(launch, stream, max(0, size - length), min(size, length)))


def search(
    launch: UUID, stream: Stream, text: str, offset: int, limit: int
) -> tuple[list[schemas.LogLine], int | None]:
    """Return lines that have `text` (ASCII in any case), and the offset to go on from, if any."""
    found: list[schemas.LogLine] = []
    size, wanted = size_of(launch, stream), text.encode().lower()
    give_up = offset + SEARCHED_AT_ONCE
    while offset < size:
        if offset >= give_up:
            return found, offset
        # With some of what lies before and after, for a match or a line that crosses the block's edge.
        base = max(0, offset - AROUND_A_MATCH)
        block = b"".join(read(launch, stream, base, offset - base + MIB + len(wanted) + AROUND_A_MATCH))
        lowered, at, edge = block.lower(), offset - base, offset - base + MIB
        while 0 <= (hit := lowered.find(wanted, at)) < edge:
            if len(found) == limit:
                return found, base + hit
            low, high = max(0, hit - AROUND_A_MATCH), hit + len(wanted) + AROUND_A_MATCH
            start = max(low, *(block.rfind(end, low, hit) + 1 for end in (b"\n", b"\r")))
            line_ends = (block.find(end, hit + 1, high) for end in (b"\n", b"\r"))
            at = min(len(block), high, *(end for end in line_ends if end >= 0))
            found.append(schemas.LogLine(offset=base + start, text=logtext.plain_line(block[start:at])))
        offset = base + max(at, edge)
    return found, None


def read_metrics(
    launch: UUID, offset: int, limit: int, complete: bool, keep_nan: bool = False
) -> tuple[list[dict[str, Any]], int, bool]:
    """Return up to `limit` points from `offset`, the offset after them, and whether there are more."""
    points: list[dict[str, Any]] = []
    if offset >= size_of(launch, "metrics"):
        return points, offset, False
    with path_of(launch, "metrics").open("rb") as file:
        file.seek(offset)
        while line := file.readline(wire.MAX_METRICS_LINE):
            if not (line.endswith(b"\n") or complete or len(line) == wire.MAX_METRICS_LINE):
                break
            if len(points) == limit:
                return points, offset, True
            offset += len(line)
            if (point := parse_point(line, keep_nan)) is not None:
                points.append(point)
    return points, offset, False


def parse_point(line: bytes, keep_nan: bool = False) -> dict[str, Any] | None:
    """Parse a JSON object, or return None. Unless kept, NaN and infinity become null, as JSON has neither."""
    try:
        point = (
            json.loads(line)
            if keep_nan
            else json.loads(line, parse_constant=lambda _: None, parse_float=_finite)
        )
    except (ValueError, RecursionError):
        return None
    return point if isinstance(point, dict) else None


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


def flattened(point: dict[str, Any], levels: int = 4) -> dict[str, Any]:
    """Turn `{"val": {"loss": 1}}` into `{"val.loss": 1}`, as the job's charts name it."""
    flat: dict[str, Any] = {}
    for name, value in point.items():
        if isinstance(value, dict) and levels:
            flat |= {f"{name}.{inner}": one for inner, one in flattened(value, levels - 1).items()}
        else:
            flat[name] = value
    return flat


def number(point: dict[str, Any], key: str) -> float | None:
    value = point.get(key)
    return value if type(value) in (int, float) and abs(value or 0) < 1e18 else None
