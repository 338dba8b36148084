"""Naming part of a data set as Hugging Face's `datasets` does: train_sft, train[:1000], train[:5%]+test."""

import re
from dataclasses import dataclass

_BOUND = r"\s*(-?\d{1,12}%?)?\s*"


@dataclass(frozen=True)
class SplitRange:
    name: str
    start: str | None = None
    stop: str | None = None

    @property
    def needs_count(self) -> bool:
        """Tell whether the bounds depend on how many rows the split has."""
        return any(bound and not bound.isdigit() for bound in (self.start, self.stop))

    def bounds(self, rows: int) -> tuple[int, int | None]:
        """Return the first row and the one past the last, counted from 0. `rows` matters if `needs_count`."""

        def resolved(bound: str) -> int:
            number = round(int(bound[:-1]) * rows / 100) if bound.endswith("%") else int(bound)
            return max(0, rows + number) if bound.startswith("-") else number

        return resolved(self.start or "0"), resolved(self.stop) if self.stop else None


def parse_split(split: str) -> list[SplitRange]:
    """Return the ranges that `split` joins with plus signs, or raise `ValueError`."""
    found = [re.fullmatch(rf"\s*([\w.-]+)(?:\[{_BOUND}:{_BOUND}\])?\s*", part) for part in split.split("+")]
    if not all(found):
        raise ValueError("must name a split; write it as train_sft, train[:1000], train[:5%] or train+test")
    return [SplitRange(*match.groups()) for match in found if match]
