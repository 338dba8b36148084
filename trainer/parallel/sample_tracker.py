"""Which samples of an epoch are in the committed model.

A position is a place in the epoch's permutation, and a range is `(start, end)` with the end left out.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

Range = tuple[int, int]


def as_ranges(positions: Iterable[int]) -> list[Range]:
    return _merged((position, position + 1) for position in positions)


def count(ranges: Iterable[Range]) -> int:
    return sum(end - start for start, end in ranges)


def _merged(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in sorted((start, end) for start, end in ranges if start < end):
        if merged and start < merged[-1][1]:
            raise ValueError(f"position {start} would be trained on twice")
        if merged and start == merged[-1][1]:
            start = merged.pop()[0]
        merged.append((start, end))
    return merged


class SampleTracker:
    """Tracks whether each position is in the pool, lent to a rank, or committed."""

    def __init__(self, length: int, committed: Iterable[Range] = ()) -> None:
        self.length = length
        self.committed = _merged(committed)
        self._pool: list[Range] = []
        self.recall()

    @property
    def done(self) -> int:
        return count(self.committed)

    @property
    def available(self) -> int:
        return count(self._pool)

    @property
    def complete(self) -> bool:
        return self.done == self.length

    def peek(self, size: int) -> list[int]:
        """Return the positions that `lend` would give."""
        return list(islice(chain.from_iterable(range(*span) for span in self._pool), size))

    def lend(self, size: int) -> list[int]:
        positions = self.peek(size)
        if positions:
            after = positions[-1] + 1
            self._pool = [(max(start, after), end) for start, end in self._pool if end > after]
        return positions

    def commit(self, ranges: Iterable[Range]) -> None:
        self.committed = _merged([*self.committed, *ranges])

    def recall(self, kept: Sequence[Range] = ()) -> None:
        """Return all lent positions to the pool, except `kept`, which surviving ranks have trained on."""
        edges = [0, *chain.from_iterable(_merged([*self.committed, *kept])), self.length]
        self._pool = _merged(zip(edges[::2], edges[1::2], strict=True))
