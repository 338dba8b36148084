"""Reading training examples from the files that people have, one at a time."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpufleet.datasets import formats
from gpufleet.datasets.examples import Example, Shapes
from gpufleet.errors import InvalidInput

__all__ = ["Example", "read_examples"]

MAX_PROBLEMS = 10


def read_examples(
    path: Path, file_format: str = "auto", columns: Mapping[str, str] | None = None
) -> Iterator[Example]:
    """Stream the file's examples; then raise `InvalidInput` if any row was bad, naming the first few."""
    shapes = Shapes(columns or {})
    problems: list[tuple[str, str]] = []
    count = 0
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
    except InvalidInput as error:
        problems += error.problems
    except UnicodeError:
        problems.append(("", "the file's text is damaged; save it as UTF-8"))
    except (EOFError, zlib.error, formats.BadGzipFile):
        problems.append(("", "the compressed file is damaged or cut short; make it again"))
    if problems or not count:
        raise InvalidInput(*problems or [("", "the file holds no examples; check that it is the right one")])
