"""Finding TensorBoard's event files, and reading their scalars as they grow."""

import contextlib
import os
import struct
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from worker.launch.workdir import CACHE_MARKS, CACHES

MOST_ENTRIES = 100_000
# A larger record is an image, a graph or a histogram.
MAX_RECORD_BYTES = 64 * 1024
_HEADER, _CHECKSUM_BYTES = struct.Struct("<QI"), 4
# Lightning writes this with the value -1, for TensorBoard's table of settings.
_PLACEHOLDER = "hp_metric", -1.0


def find(top: Path) -> Iterator[Path]:
    """Yield the event files in a folder, the shallowest first, without following links."""
    folders, seen = deque([str(top)]), 0
    while folders and seen < MOST_ENTRIES:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as listing:
            # A data set's folder may hold millions of files, which must not use up the search.
            entries = [entry for entry, _ in zip(listing, range(MOST_ENTRIES // 20), strict=False)]
            seen += len(entries)
            for entry in (
                sorted(entries, key=lambda one: one.name)
                if CACHE_MARKS.isdisjoint(one.name for one in entries)
                else ()
            ):
                if entry.is_dir(follow_symlinks=False) and entry.name not in CACHES:
                    folders.append(entry.path)
                elif entry.name.startswith("events.out.tfevents."):
                    yield Path(entry.path)


def read(file: BinaryIO, offset: int, most_records: int) -> tuple[list[tuple[int, str, float]], int]:
    """Return each scalar's step, tag and value from `offset` on, and the offset to go on from.

    TensorBoard's own loader can't start at an offset, and checks every byte of an image in Python. So the
    records are only cut apart here, and are decoded by TensorBoard's schema.
    """
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size, found = os.fstat(file.fileno()).st_size, []
    for _ in range(most_records):
        file.seek(offset)
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            break
        length = _HEADER.unpack(header)[0]
        if (end := offset + _HEADER.size + length + _CHECKSUM_BYTES) > size:
            break
        with contextlib.suppress(DecodeError):
            event = Event.FromString(file.read(length) if length <= MAX_RECORD_BYTES else b"")
            scalars = ((one.tag, _number_in(one)) for one in event.summary.value)
            found += [
                (event.step, tag, n) for tag, n in scalars if n is not None and (tag, n) != _PLACEHOLDER
            ]
        offset = end
    return found, offset


def _number_in(value: Any) -> float | None:
    """Return a scalar's value, with no more digits than its 32 bits hold."""
    if value.HasField("simple_value"):
        return float(f"{value.simple_value:.7g}")
    if value.metadata.plugin_data.plugin_name not in ("scalars", "") or value.tensor.tensor_shape.dim:
        return None
    from tensorboard.util.tensor_util import make_ndarray

    try:
        number = make_ndarray(value.tensor)
        return float(str(number)) if number.dtype.kind in "fiu" else None
    except (ValueError, TypeError, KeyError):
        return None
