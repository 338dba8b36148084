"""Reading a job's metrics file as a stream that only grows, even if the job writes the file anew."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import BinaryIO

from gpufleet import wire
from gpufleet.units import MIB
from worker.supervisor.folder import LaunchFolder

MAX_BYTES = 64 * MIB
COMPARED_BYTES = 4096
# Stands for the start of a line that is not to be judged, as after a restart.
_MID_LINE = b"\0"


class MetricsFile:
    """After a rewrite the stream goes on, from `_base`, with a line break and the file's new content."""

    def __init__(self, folder: LaunchFolder, add_notice: Callable[[str, str], None]) -> None:
        self._folder, self._add_notice = folder, add_notice
        self._base: int = (folder.read("metrics") or {}).get("base", 0)
        self._last_read: tuple[int, bytes] = (0, b"")
        self._checked: int | None = None
        self._unfinished = b""

    def chunk(self, file: BinaryIO | None, offset: int, budget: int, is_final: bool) -> wire.Chunk:
        """Return the stream's next bytes from `offset`, which is how many the server has."""
        if file is None:
            return wire.Chunk(offset=0, size=0)
        with file:
            size, (at, seen) = os.fstat(file.fileno()).st_size, self._last_read
            is_shorter = offset > self._start + size
            if is_shorter or offset < self._base or os.pread(file.fileno(), len(seen), at) != seen:
                self._start_anew(offset)
            total = min(self._start + size, MAX_BYTES)
            gap, at = b"\n" * (offset < self._start), max(0, offset - self._start)
            data = os.pread(file.fileno(), max(0, min(budget, total - offset - len(gap))), at)
            if data:
                end = at + len(data)
                self._last_read = (at := max(0, end - COMPARED_BYTES)), os.pread(file.fileno(), end - at, at)
        if total == MAX_BYTES:
            self._add_notice(
                "metrics_cut", "Only the first 64 MiB of the metrics file are kept. Report less often."
            )
        data = (gap + data)[: max(0, total - offset)]
        self._check_lines(offset, data, is_final and offset + len(data) == total < MAX_BYTES)
        return wire.Chunk(offset=offset, data=data, size=total)

    @property
    def _start(self) -> int:
        return self._base + bool(self._base)

    def _start_anew(self, offset: int) -> None:
        self._base, self._last_read, self._checked, self._unfinished = offset, (0, b""), offset, b""
        with contextlib.suppress(OSError):
            self._folder.write("metrics", {"base": offset}, durable=False)
        self._add_notice(
            "metrics_rewritten",
            "It wrote its metrics file anew. What was read before is kept, but points between two readings "
            "are missed. Append to the file: >> in a shell, or mode 'a'.",
        )

    def _check_lines(self, offset: int, data: bytes, is_end: bool) -> None:
        """Tell the job of lines that the server will pass over."""
        checked, self._checked = self._checked, max(self._checked or 0, offset + len(data))
        if checked is None and offset:
            self._unfinished = _MID_LINE
        *lines, self._unfinished = (self._unfinished + data[max(0, (checked or 0) - offset) :]).split(b"\n")
        if is_end or len(self._unfinished) > wire.MAX_METRICS_LINE:
            lines, self._unfinished = [*lines, self._unfinished], _MID_LINE
        for line in lines:
            if len(line) >= wire.MAX_METRICS_LINE:
                self._add_notice(
                    "metrics_long", "A line of its metrics file is over 64 KiB. Such lines are left out."
                )
            elif line.strip() and not line.startswith(_MID_LINE) and not _is_object(line):
                self._add_notice(
                    "metrics_odd", "A line of its metrics file is no JSON object. Such lines are left out."
                )


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
