"""An even sample of a metrics file, for charts. A refresh reads only the lines that are new."""

import re
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from uuid import UUID

from fleet.jobs.metrics import positions
from fleet.jobs.storage import log_files
from gpufleet import wire

MOST_OF_A_KIND = 800
MOST_KINDS = 32
MOST_NUMBERS = 64
LAUNCHES_KEPT = 128
_KEY = re.compile(rb'"([^"]*)"\s*:')

_STEP, _EPOCH = (
    re.compile(rb'"%s"\s*:\s*(-?\d{1,18}(?:\.\d+)?(?:[eE][-+]?\d)?)' % key) for key in (b"step", b"epoch")
)

Point = tuple[int, float, dict[str, float]]
"""A line's number, its position along a chart, and its values."""


@dataclass
class _Kind:
    """Every `stride`th of the lines that have the same keys, and the last of them."""

    line: positions.Line
    seen: int = 0
    stride: int = 1
    points: list[Point] = field(default_factory=list)
    last: tuple[int, float, bytes] = (0, 0, b"")

    def add(self, number: int, line: bytes) -> None:
        step, epoch = _STEP.search(line), _EPOCH.search(line)
        position = self.line.place(float(step[1]) if step else None, float(epoch[1]) if epoch else 0)
        if not self.seen % self.stride:
            self.points.append(_parse(number, position, line))
            if len(self.points) > MOST_OF_A_KIND:
                self.points, self.stride = self.points[::2], 2 * self.stride
        self.seen, self.last = self.seen + 1, (number, position, line)


@dataclass
class _Sample:
    lock: threading.Lock = field(default_factory=threading.Lock)
    offset: int = 0
    lines: int = 0
    run: positions.Run = field(default_factory=positions.Run)
    kinds: dict[tuple[bytes, ...], _Kind] = field(default_factory=dict)


@lru_cache(maxsize=LAUNCHES_KEPT)
def _sample_of(launch: UUID) -> _Sample:
    return _Sample()


def points_of(launch: UUID) -> list[Point]:
    """Return points from all over the file, with all of any rare kind, such as evaluations."""
    sample, unfinished = _sample_of(launch), b""
    with sample.lock:
        new_bytes = log_files.size_of(launch, "metrics") - sample.offset
        for block in log_files.read(launch, "metrics", sample.offset, new_bytes):
            *lines, unfinished = (unfinished + block).split(b"\n")
            for line in lines:
                _add(sample, line)
            if len(unfinished) > wire.MAX_METRICS_LINE:
                sample.offset, unfinished = sample.offset + len(unfinished), b""
        if unfinished.endswith(b"}") and log_files.parse_point(
            unfinished
        ):  # It may never get its line break.
            _add(sample, unfinished)
            sample.offset -= 1
        points = {one[0]: one for kind in sample.kinds.values() for one in (*kind.points, _parse(*kind.last))}
        return [points[number] for number in sorted(points)]


def curve(points: list[Point], name: str) -> list[tuple[float, float]]:
    """Return a metric's positions and values. Where the job went back to a save, the later points stand."""
    pairs: list[tuple[float, float]] = []
    for _, position, values in points:
        if name in values:
            while pairs and pairs[-1][0] >= position:
                pairs.pop()
            pairs.append((position, values[name]))
    return pairs


def _add(sample: _Sample, line: bytes) -> None:
    sample.offset += len(line) + 1
    if keys := tuple(_KEY.findall(line, 0, 200)[:8]):
        sample.lines += 1
        if keys not in sample.kinds:
            keys = keys if len(sample.kinds) < MOST_KINDS else ()
            sample.kinds.setdefault(keys, _Kind(positions.Line(sample.run)))
        sample.kinds[keys].add(sample.lines, line)


def _parse(number: int, position: float, line: bytes) -> Point:
    point = log_files.flattened(log_files.parse_point(line) or {})
    names = list(point)[:MOST_NUMBERS]
    return (
        number,
        position,
        {name: value for name in names if (value := log_files.number(point, name)) is not None},
    )
