"""Reading and writing tables, in the forms that people and spreadsheets save them."""

import codecs
import csv
import gzip
import io
import math
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_EMPTY = frozenset({"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "none", "null", "\\n"})
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))
_REMARKS = ("#", "```")
_TOTALS = frozenset({"total", "totals", "sum", "grand total"})
_GROUPED = re.compile(r"[1-9]\d{0,2}([., '\u2019_])\d{3}(\1\d{3})*(?P<decimals>(?!\1)[.,]\d+)?")
_LARGEST = 1e15


class FileProblem(Exception):
    """A file that can't be used. The message names the file, the place and the remedy."""


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    cells: Mapping[str, str]
    decimal: str
    """The file's decimal mark, or "" where nothing in the file shows it."""

    def problem(self, message: str) -> FileProblem:
        return FileProblem(f"{self.path}, line {self.line}: {message}")

    def text(self, *columns: str) -> str:
        """Return the first of these columns that is filled in."""
        return next((self.cells[column] for column in columns if self.cells.get(column)), "")

    def optional(self, column: str) -> str:
        """Return the column's text, with the usual ways of writing "nothing" read as empty."""
        text = self.cells.get(column, "")
        return "" if text.lower() in _EMPTY else text

    def number(self, column: str, *, whole: bool = False) -> float | None:
        """Parse a number of at least 0; None for an empty cell."""
        text = self.optional(column)
        if not text:
            return None
        digits = unicodedata.normalize("NFKC", text).lstrip("'").removesuffix("%").strip()
        try:
            value = float(self._plain(column, digits, whole))
        except ValueError:
            value = math.nan
        value /= 100 if text.endswith("%") else 1
        if not 0 <= value < _LARGEST or (whole and not value.is_integer()):
            raise self.problem(
                f"{column} is {text!r}; write a {'whole ' * whole}number, 0 or more, with no unit"
            )
        return value

    def _plain(self, column: str, text: str, whole: bool) -> str:
        """Rewrite a number without thousands marks, and with a decimal point."""
        grouped = _GROUPED.fullmatch(text)
        if not grouped:
            return text.replace(",", ".")
        mark = grouped[1]
        if mark in ".," and not grouped[2] and not grouped["decimals"]:
            if mark == self.decimal and not (whole and not text.endswith("000")):
                return text.replace(",", ".")
            if not self.decimal and not whole:
                choices = f"{text.replace(mark, '')} or {text.replace(mark, '.')}0"
                raise self.problem(f"{column} is {text!r}, which could mean two things; write {choices}")
        return text.replace(mark, "").replace(",", ".")


def column_name(heading: str) -> str:
    """Normalise a heading, so that "RAM (MB)" and "ram_mb" are one column."""
    return "_".join(re.findall(r"[a-z0-9]+", unicodedata.normalize("NFKC", heading).lower()))


def read_rows(path: Path, known: Sequence[str], headers: Sequence[set[str]]) -> list[Row]:
    """Read the rows under the first line that has all the columns of one of `headers`.

    Headings are matched to the `known` columns whatever their case and word breaks.
    """
    lines = io.StringIO(_decode(path), newline=None).readlines()
    spelled = {name.replace("_", ""): name for name in known}
    first, delimiter, names = _find_header(path, lines, spelled, headers)
    if repeated := sorted({name for name in names if name in known and names.count(name) > 1}):
        raise FileProblem(f"{path}, line {first + 1}: the column {repeated[0]} appears twice; remove one")
    records = list(_records(path, lines, first, delimiter, names))
    decimal = _decimal_mark(delimiter, (cell for _, cells in records for cell in cells))
    return [Row(path, line, dict(zip(names, cells, strict=False)), decimal) for line, cells in records]


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(header)
            writer.writerows(rows)
    except OSError as error:
        raise FileProblem(f"can't write {path}: {error.strerror}") from None


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise FileProblem(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FileProblem(f"{path} is a workbook or an archive; save the sheet as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("cp1252", "replace")
    return text.translate(_INVISIBLE).replace("\0", "")


def _find_header(
    path: Path, lines: list[str], spelled: Mapping[str, str], headers: Sequence[set[str]]
) -> tuple[int, str, list[str]]:
    closest: set[str] = set()
    for at, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            names = _names(line.split(delimiter), spelled)
            if any(header.issubset(names) for header in headers):
                return at, delimiter, names
            closest = max(closest, headers[0].intersection(names), key=len)
    missing = ", ".join(sorted(headers[0] - closest))
    raise FileProblem(f"{path}: found no header line with the column{'s' * (',' in missing)} {missing}")


def _names(cells: Iterable[str], spelled: Mapping[str, str]) -> list[str]:
    return [spelled.get(name.replace("_", ""), name) for name in map(column_name, cells)]


def _records(
    path: Path, lines: list[str], first: int, delimiter: str, names: list[str]
) -> Iterator[tuple[int, list[str]]]:
    # sacct quotes nothing, so a quotation mark in a job's name is only that, unless a spreadsheet saved it.
    from_sacct = delimiter == "|" and '"' not in lines[first] and {"jobid", "jobidraw"} & set(names)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if from_sacct else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines[first:], delimiter=delimiter, skipinitialspace=True, quoting=quoting, strict=False
    )
    try:
        heading = [cell.strip() for cell in next(reader)]
        for record in reader:
            cells, line = [cell.strip() for cell in record], first + reader.line_num
            if (
                not any(cells)
                or cells == heading
                or cells[0].startswith(_REMARKS)
                or cells[0].lower() in _TOTALS
            ):
                continue
            if from_sacct and "jobname" in names and (extra := len(cells) - len(names)) > 0:
                at = names.index("jobname")
                cells[at : at + extra + 1] = [delimiter.join(cells[at : at + extra + 1])]
            if any(cells[len(names) :]) or any("\n" in cell and delimiter in cell for cell in cells):
                raise FileProblem(f"{path}, line {line}: the cells don't match the header; check its quotes")
            yield line, cells
    except csv.Error as error:
        raise FileProblem(f"{path}, line {first + reader.line_num}: {error}") from None


def _decimal_mark(delimiter: str, cells: Iterable[str]) -> str:
    if delimiter == ",":
        return "."
    marks = {
        found[1]
        for cell in cells
        if (found := re.fullmatch(r"\d+([.,])\d+", cell)) and not _GROUPED.fullmatch(cell)
    }
    return marks.pop() if len(marks) == 1 else ""
