"""Reading training examples from the files that people have, one at a time."""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpufleet.datasets import formats
from gpufleet.datasets.examples import Example, Shapes
from gpufleet.errors import InvalidInput

__all__ = ["Example", "check_examples", "read_examples"]

MAX_PROBLEMS = 10
# What reading a row costs, however short it is.
_ROW_CHARS = 256


def read_examples(
    path: Path,
    file_format: str = "auto",
    columns: Mapping[str, str] | None = None,
    most_chars: float = math.inf,
) -> Iterator[Example]:
    """Stream the file's examples; then raise `InvalidInput` if any row was bad, naming the first few."""
    shapes = Shapes(columns or {})
    problems: list[tuple[str, str]] = []
    count = chars = 0
    try:
        for where, row in formats.rows(path, file_format, shapes):
            try:
                example = shapes.example(row)
            except ValueError as error:
                problems.append((where, str(error)))
                if len(problems) == MAX_PROBLEMS:
                    break
            else:
                count += 1
                yield example
                chars += _ROW_CHARS + len(example.text) + sum(len(turn["content"]) for turn in example.turns)
                if chars > most_chars:
                    break
    except InvalidInput as error:
        problems += error.problems
    except UnicodeError:
        problems.append(("", "the file's text is damaged; save it as UTF-8"))
    except (EOFError, zlib.error, formats.BadGzipFile):
        problems.append(("", "the compressed file is damaged or cut short; make it again"))
    if problems or not count:
        raise InvalidInput(*problems or [("", "the file holds no examples; check that it is the right one")])


def check_examples(
    path: Path, file_format: str, columns: Mapping[str, str], most_chars: float = math.inf
) -> None:
    for _ in read_examples(path, file_format, columns, most_chars):
        pass
