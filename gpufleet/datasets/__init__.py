"""Reading training examples from the files that people have, one at a time."""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpufleet.datasets import formats
from gpufleet.datasets.examples import Example, Shapes
from gpufleet.datasets.lines import Place
from gpufleet.datasets.tally import Tally
from gpufleet.errors import InvalidInput

__all__ = ["Example", "check_examples", "read_examples", "read_rows"]

MAX_PROBLEMS = 10
# What reading a row costs, however short it is.
_ROW_CHARS = 256


def read_rows(
    path: Path, file_format: str, columns: Mapping[str, str], name: str = ""
) -> Iterator[tuple[Place, Example | str]]:
    """Stream each row's place, with its example or else what is wrong with it.

    `name` is the file's own, if it is stored under another. Raises `InvalidInput` for a damaged file.
    """
    shapes = Shapes(columns)
    try:
        for place, row in formats.rows(path, file_format, shapes, name or path.name):
            try:
                yield place, shapes.example(row, place)
            except ValueError as error:
                yield place, str(error)
    except UnicodeError:
        raise InvalidInput(("", "the file's text is damaged; save it as UTF-8")) from None
    except (EOFError, zlib.error, formats.BadGzipFile):
        raise InvalidInput(("", "the compressed file is damaged or cut short; make it again")) from None


def read_examples(
    path: Path,
    file_format: str = "auto",
    columns: Mapping[str, str] | None = None,
    most_chars: float = math.inf,
    name: str = "",
) -> Iterator[Example]:
    """Stream the file's examples; then raise `InvalidInput` if any row was bad, naming the first few."""
    problems: list[tuple[str, str]] = []
    count = chars = 0
    try:
        for place, example in read_rows(path, file_format, columns or {}, name):
            if isinstance(example, str):
                problems.append((str(place), example))
            else:
                count, chars = count + 1, chars + _ROW_CHARS + example.chars
                if not problems:
                    yield example
            if len(problems) == MAX_PROBLEMS or chars > most_chars:
                break
    except InvalidInput as error:
        problems += error.problems
    if problems or not count:
        raise InvalidInput(*problems or [("", "the file holds no examples; check that it is the right one")])


def check_examples(
    path: Path,
    file_format: str,
    columns: Mapping[str, str],
    most_chars: float = math.inf,
    name: str = "",
    method: str = "sft",
) -> None:
    """Raise `InvalidInput` for what shows without the model: bad rows, or the wrong kind of rows."""
    tally = Tally()
    for example in read_examples(path, file_format, columns, most_chars, name):
        tally.rows += 1
        if misfit := example.misfit(method):
            tally.add("unfit", misfit, str(example.place))
            if tally.is_hopeless:
                break
    tally.check()
