"""A job's `outputs`: patterns, as in .gitignore, for the files of its working folder that are kept."""

import re
from collections.abc import Iterable

from pathspec import GitIgnoreSpec


def parse(patterns: Iterable[str]) -> GitIgnoreSpec:
    """Compile the patterns. `./out` means the folder `out` at the top."""
    return GitIgnoreSpec.from_lines(
        re.sub(r"^(!?)\.(/|$)", lambda m: m[1] + (m[2] or "*"), one) for one in patterns
    )


def check(pattern: str) -> str:
    """Return the pattern, or raise `ValueError` if it could match nothing in a working folder."""
    if ".." in pattern.split("/") or pattern.startswith(("~", "$")):
        raise ValueError(f"{pattern!r:.60} is not within the job's own folder; write a path such as out/")
    try:
        is_pattern = any(one.include is not None for one in parse([pattern]).patterns)
    except (ValueError, re.error):
        is_pattern = False
    if not is_pattern:
        raise ValueError(f"{pattern!r:.60} is no pattern; write one as in .gitignore, such as out/ or *.pt")
    return pattern
