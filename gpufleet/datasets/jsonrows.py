"""JSON Lines, and JSON arrays of any size, read one row at a time."""

import json
import re
from typing import IO

from gpufleet.datasets.lines import MAX_ROW_CHARS, TOO_LONG, Place, Rows, lines, undecodable
from gpufleet.errors import InvalidInput

_BLOCK_CHARS = 64 * 1024
_ARRAY_START = re.compile(r'\s*(\{\s*"(data|rows|train|examples|items)"\s*:\s*)?\[', re.IGNORECASE)
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def rows(file: IO[str], head: str) -> Rows:
    if start := _ARRAY_START.match(head):
        return _values(file, start.end())
    # A first line that is just a brace starts an object that was printed over several lines.
    return _values(file, 0) if re.match(r"\s*\{[ \t]*\n", head) else _one_a_line(file)


def _one_a_line(file: IO[str]) -> Rows:
    for number, line in lines(file):
        if line.strip():
            row: object
            try:
                row = undecodable(line) or json.loads(line.strip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                row = ValueError(f"is not JSON ({getattr(error, 'msg', error)}); write one object a line")
            yield Place(number), row


def _values(file: IO[str], opening_chars: int) -> Rows:
    """Yield the values of the array that the opening starts, or with no opening, all up to the file's end."""
    line = 1 + file.read(opening_chars).count("\n")
    text, at, count, decoder = "", 0, 0, json.JSONDecoder()
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if opening_chars and text.startswith("]", at):
            return _check_nothing_follows(text[at + 1 :] + file.read(_BLOCK_CHARS), line)
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            too_long = len(text) - at >= MAX_ROW_CHARS
            if not too_long and (more := file.read(max(_BLOCK_CHARS, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not opening_chars:
                return
            raise _refusal(error, text, at, line, too_long) from None
        count += 1
        yield Place(line, count), undecodable(text[at:end]) or row
        line, at = line + text.count("\n", at, end), end


def _refusal(error: Exception, text: str, at: int, line: int, too_long: bool) -> InvalidInput:
    why = getattr(error, "msg", str(error))
    if at == len(text):
        return InvalidInput((f"line {line}", "the array has no closing bracket; the file may be cut short"))
    if too_long and (why.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 10):
        return InvalidInput((f"line {line}", TOO_LONG))
    line += text.count("\n", at, getattr(error, "pos", at))
    return InvalidInput((f"line {line}", f"is not JSON ({why}); check its quotes, commas and brackets"))


def _check_nothing_follows(rest: str, line: int) -> None:
    if rest.strip(" \t\n}\x1a"):
        raise InvalidInput((f"line {line}", "more follows the array; keep one array of examples in the file"))
