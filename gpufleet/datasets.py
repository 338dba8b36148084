"""Reading training examples from JSON Lines files."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpufleet import textfiles
from gpufleet.errors import InvalidInput
from gpufleet.units import MIB

MAX_LINE_CHARS = 16 * MIB
MAX_PROBLEMS = 10


@dataclass(frozen=True, slots=True)
class Example:
    """The loss counts on `text` alone. With a `question`, `text` is its answer."""

    text: str
    question: str | None = None


def read_examples(path: Path) -> Iterator[Example]:
    """Stream the file's examples; then raise `InvalidInput` if any line was bad, naming the first few."""
    problems: list[tuple[str, str]] = []
    count = 0
    with path.open("rb") as raw:
        encoding = textfiles.encoding_of(raw.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), start=1):
                # Files joined with cat carry a byte order mark in the middle.
                row = line.strip("\ufeff\x1a \t\n")
                if not row:
                    continue
                try:
                    example = _example(row, cut=len(line) >= MAX_LINE_CHARS)
                except ValueError as error:
                    problems.append((f"line {number}", str(error)))
                    if len(problems) == MAX_PROBLEMS or row.startswith("[") or len(line) >= MAX_LINE_CHARS:
                        break
                else:
                    count += 1
                    yield example
        except UnicodeError:
            problems.append(("", f"the file is not valid {encoding}; save it as UTF-8"))
    if problems or not count:
        raise InvalidInput(*problems or [("", "the file holds no examples; write one JSON object a line")])


def _example(line: str, cut: bool) -> Example:
    if cut:
        raise ValueError("is over 16 million characters; write one example a line")
    if re.search("[\udc80-\udcff]", line):
        raise ValueError("is not UTF-8 text; save the file as UTF-8")
    if line.startswith("["):
        raise ValueError("starts a JSON array; write JSON Lines instead, one object a line")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({getattr(error, 'msg', error)}); write one object a line") from None
    if not isinstance(row, dict):
        raise ValueError('is not an object; write it as {"text": "..."}')
    row = {textfiles.plain_key(key): value for key, value in row.items()}
    if "question" in row and "answer" in row:
        return Example(_text(row, "answer"), _text(row, "question"))
    if "text" in row:
        return Example(_text(row, "text"))
    raise ValueError(f"needs text, or question and answer, but has {list(row)!r:.100}; rename the keys")


def _text(row: dict[str, object], key: str) -> str:
    value = row[key]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{key} must be text, not {json.dumps(value):.40}; fill it in or remove the row")
    # Half an emoji, left by a cut in the wrong place, would crash the tokenizer.
    return re.sub("[\ud800-\udfff]", "\ufffd", str(value))
