"""Telling a file's format, and reading its rows. A row that can't be read is given as a `ValueError`."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterator
from gzip import BadGzipFile
from itertools import islice
from pathlib import Path
from typing import IO, Any

from gpufleet import tables, textfiles
from gpufleet.datasets import jsonrows
from gpufleet.datasets.examples import Shapes
from gpufleet.datasets.lines import MAX_ROW_CHARS, Place, Rows, lines, undecodable
from gpufleet.errors import InvalidInput, UserError
from gpufleet.units import MIB

__all__ = ["BadGzipFile", "NeedsPyarrow", "format_by_name", "rows"]

# Other formats show in a file's content. These two can be mistaken for each other.
_BY_SUFFIX = {".txt": "text", ".md": "text", ".csv": "csv", ".tsv": "csv"}
_ONE_COLUMN = "\x1f"


class NeedsPyarrow(UserError):
    pass


def format_by_name(name: str) -> str:
    """Return the format that a file's name suggests, or `auto` if its content must tell."""
    return _BY_SUFFIX.get(Path(name.lower().removesuffix(".gz")).suffix, "auto")


def rows(path: Path, file_format: str, shapes: Shapes, name: str) -> Rows:
    with path.open("rb") as raw:
        magic = raw.read(4)
    if magic == b"PAR1" or file_format == "parquet":
        yield from _parquet_rows(path)
        return
    if magic in tables.WORKBOOK_SIGNATURES:
        raise InvalidInput(("", "the file is a workbook or a zip; save it as CSV, or unpack it"))
    with gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        head = file.read(MIB)
        file.seek(0)
        if file_format == "auto":
            file_format = _format_of(head, shapes, name)
        if file_format == "json":
            yield from jsonrows.rows(file, head)
        elif file_format == "csv":
            yield from _table_rows(file, head, shapes)
        else:
            yield from _text_rows(file, head)


def _format_of(head: str, shapes: Shapes, name: str) -> str:
    """Choose the format. Rows that are malformed must be refused as rows, and not learned as prose."""
    first_lines = tables.first_lines(head)
    named, header = format_by_name(name), _header(head, shapes)
    opens_as_json = re.match(r'\s*(\{|\[\s*([\[{"\]]|$))', head)
    if named == "text":  # Rows are often saved as .txt, by Excel for one.
        if re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:', head):
            return "json"
        is_table = header and len(header.cells) > 1 and _is_table(first_lines, header.delimiter)
        return "csv" if is_table else "text"
    if opens_as_json or re.search(r"\.(nd)?jsonl?(\.gz)?$", name, re.IGNORECASE):
        return "json"
    if header or named == "csv":
        return "csv"
    if any(re.match(r'[\s\[]*\{\s*("|$)', line) for line in first_lines):  # Under a title or a comment.
        return "json"
    has_one_column = re.match(r'\s*"?[^\W\d]\w{0,40}"?\n[^\n]', head)
    is_table = bool(has_one_column) or any(_is_table(first_lines, one) for one in tables.DELIMITERS)
    return "csv" if is_table else "text"


def _is_table(first_lines: list[str], delimiter: str) -> bool:
    """Tell a table from prose: by names over rows as wide, or by delimiters with no space after them."""
    text = "\n".join(first_lines)
    found = _first_rows(text, delimiter)
    named = found and all(re.fullmatch(r"[\w ()-]{0,40}", cell) for cell in found[0])
    if named and len(found[0]) > 1 and all(len(row) == len(found[0]) for row in found[1:]):
        return True
    as_in_prose = rf"{re.escape(delimiter)}(?= |$)|(?<=\d),(?=\d{{3}}\b)|^\t+"
    widths = [len(row) for row in _first_rows(re.sub(as_in_prose, "", text, flags=re.MULTILINE), delimiter)]
    return sum(width > 1 for width in widths) > 0.7 * len(widths)


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    found = [row for row in tables.split_rows(text, delimiter) if any(row)][:10]
    while len(found) > 2 and len(found[0]) == 1:
        del found[0]  # A title.
    return found


def _header(head: str, shapes: Shapes) -> tables.Header | None:
    return tables.find_header(head, lambda header: shapes.fit(header.cells))


def _table_rows(file: IO[str], head: str, shapes: Shapes) -> Rows:
    header = _header(head, shapes)
    if header is None:
        first = head.strip().partition("\n")[0]
        splits = (row for delimiter in tables.DELIMITERS for row in tables.split_rows(first, delimiter))
        cells = max(splits, key=len, default=[])
        line = head.count("\n", 0, head.find(first)) + 1
        problem = f"the header {shapes.missing(cells)}. For prose, set adapter.format to text"
        raise InvalidInput((f"line {line}", problem))
    keys = [textfiles.plain_key(cell) for cell in header.cells]
    tables.refuse_repeated_columns(keys, f"line {header.line}")
    delimiter = header.delimiter if len(keys) > 1 else _ONE_COLUMN
    csv.field_size_limit(MAX_ROW_CHARS)
    # Where the header has spaces around its names, those around the cells aren't meant either.
    padded = any(cell != cell.strip() for cell in header.text.split(delimiter))
    body = islice((line for _, line in lines(file)), header.line, None)
    reader = csv.reader(body, delimiter=delimiter, strict=not padded, skipinitialspace=padded)
    while True:
        where = Place(header.line + reader.line_num + 1)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise tables.invalid_csv(str(where), error) from None
        if any(cell.strip() for cell in cells) and cells != header.cells:
            yield where, undecodable("".join(cells)) or _table_row(keys, cells, padded)


def _table_row(keys: list[str], cells: list[str], padded: bool) -> object:
    if any(cells[len(keys) :]) or any(keys[len(cells) :]):
        advice = "put quotes around a cell that holds the separator, and give every cell"
        return ValueError(f"has {len(cells)} cells, and the header {len(keys)}; {advice}")
    return {key: cell.strip() if padded else cell for key, cell in zip(keys, cells, strict=False)}


def _text_rows(file: IO[str], head: str) -> Rows:
    """Yield an example for each paragraph if blank lines part them, and else for each line."""
    if "\0" in head:
        raise InvalidInput(("", "the file is not text; give JSON Lines, JSON, CSV, Parquet or plain text"))
    by_paragraph = re.search(r"\n[ \t]*\n", head.strip())
    for number, text in _paragraphs(file) if by_paragraph else lines(file):
        if text.strip():
            yield Place(number), undecodable(text) or text.strip()


def _paragraphs(file: IO[str]) -> Iterator[tuple[int, str]]:
    held: list[str] = []
    size = number = 0
    for number, line in lines(file):
        if held and (not line.strip() or size > MIB):
            yield number - len(held), "\n".join(held)
            held, size = [], 0
        if line.strip():
            held.append(line.rstrip())
            size += len(line)
    yield number + 1 - len(held), "\n".join(held)


def _parquet_rows(path: Path) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise NeedsPyarrow("Reading Parquet needs pyarrow. Run: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Place(number, unit="row"), {key: _without_nulls(value) for key, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise InvalidInput(("", f"the file is not whole Parquet ({error!s:.100}); write it again")) from None


def _without_nulls(value: Any) -> Any:
    """Drop the null keys that Parquet gives each object in a column, for the keys of the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
