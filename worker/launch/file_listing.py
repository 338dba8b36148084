"""Listing a folder of a job's as the server will name its files, and counting what is left out."""

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from gpufleet.files import MAX_PATH_CHARS
from worker.launch import jobfiles

NAMED = 5


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    real_path: str
    """Percent-encoded, if `name` is not the file's true path."""
    source: str
    """The file to read. Empty for a link that leads to no plain file."""
    info: os.stat_result
    link: str = ""

    @property
    def size(self) -> int:
        return self.info.st_size if self.source else len(self.link.encode())


@dataclass
class Tally:
    """Counts files, and keeps the first few names, each with a reason."""

    files: int = 0
    size_bytes: int = 0
    named: list[str] = field(default_factory=list)

    def add(self, name: str, why: str, size_bytes: int = 0) -> None:
        self.files, self.size_bytes = self.files + 1, self.size_bytes + size_bytes
        if len(self.named) < NAMED:
            shown = printable(name)
            self.named.append(f"{shown if len(shown) < 120 else f'{shown[:80]}…{shown[-30:]}'} ({why:.130})")

    def __str__(self) -> str:
        return ", ".join(self.named) + f", and {self.files - NAMED:,} more" * (self.files > NAMED)


@dataclass
class LeftOut:
    unsent: Tally = field(default_factory=Tally)
    """What has content that the server did not get."""
    empty: Tally = field(default_factory=Tally)
    """Links out of the folder, pipes and sockets."""
    renamed: Tally = field(default_factory=Tally)


def printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace").replace("\n", "\\n")


@dataclass(frozen=True)
class Listing:
    top: Path
    work: Path
    """The launch's work folder."""
    first_work: Path
    """Where that was while the job ran, as its absolute links still say."""
    prefix: str = ""
    copies_linked: bool = True
    """Whether a link to a file elsewhere in `work` counts as that file."""
    wanted: Callable[[str, os.stat_result], bool] = lambda path, info: True
    enter: Callable[[str, list[str]], bool] = lambda folder, names: True

    def entries(self, left_out: LeftOut) -> Iterator[Entry]:
        escaped: set[str] = set()
        for path, info in jobfiles.walk(self.top, self.enter):
            if isinstance(info, OSError):
                left_out.unsent.add(self.prefix + path, str(info.strerror))
            elif self.wanted(path, info):
                name = self._name(path, escaped, left_out)
                real_path = quote(os.fsencode(path)) if name != self.prefix + path else ""
                if len(name) > MAX_PATH_CHARS or len(real_path) > 3 * MAX_PATH_CHARS:
                    left_out.unsent.add(name, f"its path is over {MAX_PATH_CHARS:,} characters", info.st_size)
                elif stat.S_ISREG(info.st_mode):
                    yield Entry(name, real_path, f"{self.top}/{path}", info)
                elif not stat.S_ISLNK(info.st_mode):
                    left_out.empty.add(name, "a pipe, socket or device")
                elif entry := self._linked(Entry(name, real_path, f"{self.top}/{path}", info), left_out):
                    yield entry

    def _name(self, path: str, escaped: set[str], left_out: LeftOut) -> str:
        """Escape a path that is no line of text. If that gives another file's path, add a number."""
        if (name := printable(path)) != path:
            plain, count = name, 1
            while name in escaped or os.path.lexists(f"{self.top}/{name}"):
                count += 1
                name = f"{plain}~{count}"
            escaped.add(name)
            if name != plain:
                left_out.renamed.add(self.prefix + plain, f"now {self.prefix}{name}")
        return self.prefix + name

    def target_of(self, link: Path | str) -> Path:
        target = Path(os.path.realpath(link))
        if target.is_relative_to(self.first_work):
            return Path(os.path.realpath(self.work / target.relative_to(self.first_work)))
        return target

    def _linked(self, link: Entry, left_out: LeftOut) -> Entry | None:
        try:
            text, target = os.readlink(link.source), self.target_of(link.source)
            is_inside, is_file = target.is_relative_to(self.top), os.path.isfile(target)
            relative = os.path.relpath(target, os.path.dirname(link.source))
            relative *= is_inside and relative == printable(relative) and len(relative) <= MAX_PATH_CHARS
            if is_file and (is_inside or (self.copies_linked and target.is_relative_to(self.work))):
                return Entry(link.name, link.real_path, str(target), target.stat(), relative)
        except (OSError, RecursionError):
            left_out.empty.add(link.name, "a link that can't be followed")
            return None
        if not relative:
            left_out.empty.add(link.name, f"a link out of the folder, to {printable(text)}")
        return Entry(link.name, link.real_path, "", link.info, relative) if relative else None
