"""Counting what became of a data set's rows, and deciding when too many can't be trained on."""

import math
from collections.abc import Iterable
from typing import Literal

from gpufleet.errors import InvalidInput
from gpufleet.schemas import Remark

# Rows that can't be trained on are skipped up to this share, rounded up. More would change what is learned.
MOST_UNFIT = 0.1
# This many, if they are most of the rows so far, refuse a data set before the rest of it is read.
HOPELESS = 500
MAX_REMARKS, MAX_PLACES = 40, 5

Kind = Literal["unfit", "skipped", "cut", "note"]


class Tally:
    def __init__(self) -> None:
        self.rows = 0
        self._remarks: dict[tuple[Kind, str], Remark] = {}

    def add(self, kind: Kind, text: str, place: str) -> None:
        """Count a row that `text` is true of. Past a bound, further texts are counted as one."""
        if (kind, text) not in self._remarks and len(self._remarks) >= MAX_REMARKS:
            text = "has something else that is like these"
        remark = self._remarks.setdefault((kind, text), Remark(kind=kind, text=text, rows=0, places=[]))
        remark.rows += 1
        remark.places += [place][: MAX_PLACES - len(remark.places)]

    def add_unused(self, keys: Iterable[str], place: str) -> None:
        if names := ", ".join(f"{key:.60}" for key in keys):
            self.add("note", f"has keys that are not used: {names:.300}", place)

    def count(self, *kinds: Kind) -> int:
        return sum(remark.rows for remark in self._remarks.values() if remark.kind in kinds)

    @property
    def remarks(self) -> list[Remark]:
        order = ("unfit", "skipped", "cut", "note")
        return sorted(self._remarks.values(), key=lambda remark: (order.index(remark.kind), -remark.rows))

    @property
    def is_hopeless(self) -> bool:
        return self.count("unfit") >= max(HOPELESS, self.rows / 2)

    def check(self) -> None:
        """Raise `InvalidInput` if no row is left, or if too many can't be trained on."""
        unfit, left = self.count("unfit"), self.rows - self.count("unfit", "skipped")
        if left and unfit <= math.ceil(MOST_UNFIT * self.rows):
            return
        causes = [one for one in self.remarks if one.kind == "unfit" or (one.kind == "skipped" and not left)]
        raise InvalidInput(
            *(
                (one.places[0], f"{one.text} ({one.rows:,} of {self.rows:,} row{'s' * (self.rows > 1)})")
                for one in causes[:3]
            )
        )
