"""A log's bytes as the lines that a terminal would be left showing."""

import re

TAIL_BYTES = 8192

_ESCAPES = re.compile(r"\x1b(\[[0-9;?]*[ -/]*[@-~]|\][^\x07\n]*\x07)")


def plain_line(raw: bytes) -> str:
    versions = _ESCAPES.sub("", raw.decode(errors="replace")).split("\r")
    last = next((version for version in reversed(versions) if version), "")
    return "".join(char if char.isprintable() else " " for char in last.expandtabs())


def last_lines(tail: bytes, count: int = 12) -> list[str]:
    return [plain_line(line)[:500] for line in tail.rstrip().split(b"\n")[-count:]] if tail.strip() else []


def last_exception(tail: bytes) -> str:
    """Return the last line that names a Python exception, or ""."""
    lines = reversed(last_lines(tail, 200))
    return next((line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception)\b", line)), "")
