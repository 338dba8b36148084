"""A job's `outputs`: patterns, as in .gitignore, for the files of its working folder that are kept."""

import re

from pathspec import GitIgnoreSpec


def _compile(pattern: str) -> GitIgnoreSpec:
    """Compile a pattern without its `!`. `./out` means the folder `out` at the top."""
    return GitIgnoreSpec.from_lines(
        [re.sub(r"^\.(/|$)", lambda dot: dot[1] or "*", pattern.removeprefix("!"))]
    )


class Patterns:
    """The last pattern that matches a file, or its folder, decides. After a first `!`, all else is kept."""

    def __init__(self, patterns: list[str]) -> None:
        self._specs = [(one, _compile(one)) for one in patterns]
        self._keeps_the_rest = bool(patterns) and patterns[0].startswith("!")
        self.unmatched = {one for one in patterns if not one.startswith("!")}
        """The patterns that have matched no file so far."""

    def keep(self, path: str) -> bool:
        matching = [one for one, spec in self._specs if spec.match_file(path)]
        self.unmatched.difference_update(matching)
        return not matching[-1].startswith("!") if matching else self._keeps_the_rest

    def name(self, folder_name: str) -> bool:
        return any(folder_name in one.split("/") for one, _ in self._specs if not one.startswith("!"))


def check(pattern: str) -> str:
    """Return the pattern, or raise `ValueError` if it could match nothing in a working folder."""
    if ".." in pattern.split("/") or pattern.startswith(("~", "$")):
        raise ValueError(f"{pattern!r:.60} is not within the job's own folder; write a path such as out/")
    try:
        is_pattern = any(one.include for one in _compile(pattern).patterns)
    except (ValueError, re.error):
        is_pattern = False
    if not is_pattern:
        raise ValueError(f"{pattern!r:.60} is no pattern; write one as in .gitignore, such as out/ or *.pt")
    return pattern
