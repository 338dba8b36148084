"""Finding the header and the delimiter of a CSV or TSV table. Data sets and inventory files share this."""

import csv
import io
from collections.abc import Callable
from typing import NamedTuple

from gpufleet.errors import InvalidInput

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
# The first bytes of a zip, such as .xlsx, and of the older .xls.
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Header(NamedTuple):
    line: int
    """Counted from 1."""
    text: str
    delimiter: str
    cells: list[str]


def first_lines(text: str) -> list[str]:
    """Return the lines that a header may be among."""
    return text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]


def split_rows(text: str, delimiter: str) -> list[list[str]]:
    """Split the start of `text` into rows of cells. Return no rows if it is not CSV."""
    try:
        return list(csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def find_header(text: str, fits: Callable[[Header], bool], most_chars: int | None = None) -> Header | None:
    """Return the first line and delimiter that `fits` accepts, splitting up to `most_chars` of each line."""
    candidates = (
        Header(number, line, delimiter, cells)
        for number, line in enumerate(first_lines(text), start=1)
        for delimiter in DELIMITERS
        for cells in split_rows(line[:most_chars], delimiter)
    )
    return next(filter(fits, candidates), None)


def refuse_repeated_columns(keys: list[str], where: str) -> None:
    if twice := next((key for key in keys if key and keys.count(key) > 1), None):
        raise InvalidInput((where, f"the column {twice} stands twice; keep one"))


def invalid_csv(where: str, error: csv.Error) -> InvalidInput:
    return InvalidInput((where, f"is not valid CSV ({error}); check its quotes"))
