"""A text file's lines, with a bound on their length."""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from gpufleet.errors import InvalidInput
from gpufleet.units import MIB

MAX_ROW_CHARS = 16 * MIB
TOO_LONG = "is over 16 million characters; split it into shorter examples"


class Place(NamedTuple):
    """Where a row starts in its file."""

    line: int
    item: int = 0
    """Its number in a JSON array, whose items may share a line."""
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.unit} {self.line}" + (f" (item {self.item})" if self.item else "")


Rows = Iterator[tuple[Place, object]]


def lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS), ""), start=1):
        if len(line) == MAX_ROW_CHARS:
            raise InvalidInput((f"line {number}", TOO_LONG))
        # Files joined with cat carry a byte order mark in the middle, and DOS left a mark at the end.
        yield number, line.strip("\ufeff\x1a")


def undecodable(text: str) -> ValueError | None:
    """Return an error if `text` holds the characters that `surrogateescape` puts for bad bytes."""
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        return ValueError("is not UTF-8 text; save the file as UTF-8")
    return None
