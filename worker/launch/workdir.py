"""Finding what a job has created or changed in its own folder."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from gpufleet.output_patterns import Patterns
from gpufleet.units import show_bytes
from worker.launch import jobfiles
from worker.launch.file_listing import Entry, LeftOut, Listing, printable
from worker.supervisor.folder import LaunchFolder

CACHES = frozenset((".git", ".cache", "__pycache__", ".ipynb_checkpoints", "node_modules", ".triton", ".nv"))
# A folder with one of these is a virtual environment, a conda environment, or declares itself a cache.
CACHE_MARKS = frozenset(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
_SENT_OTHERWISE = frozenset(("code", "output", "checkpoint", "metrics.jsonl"))
_FILLED_BY_US = frozenset(("data", "inputs"))
BESIDE = "beside-workdir/"


def _version(info: os.stat_result) -> list[int]:
    return [*jobfiles.version_of(info), info.st_ctime_ns]


def record_baseline(folder: LaunchFolder, restored: Collection[str], borrowed: Collection[str]) -> None:
    """Note the files that are not to be sent unless they change: code, inputs, and other nodes' saves."""
    versions = {
        # A checkpoint's files are linked while they are sent, which changes their ctime.
        path: jobfiles.version_of(info) if path.startswith("checkpoint/") else _version(info)
        for path, info in jobfiles.walk(folder.work)
        if not isinstance(info, OSError)
        and "/" in path
        and (path in borrowed or path not in restored or path.startswith("inputs/"))
    }
    if versions:
        folder.write("baseline", versions)


@dataclass
class Workdir:
    """Lists the working folder's new and changed files, and any that the job put beside that folder."""

    listing: Listing
    baseline: dict[str, list[int]] | None
    """None for a launch that an older worker started."""
    outputs: list[str] | None
    writes_data: bool = False
    """Whether the trainer writes files of its own in `data`."""
    passed_over: int = field(init=False, default=0)
    """How many files `outputs` left out."""

    def __post_init__(self) -> None:
        self.patterns = Patterns(self.outputs or [])
        self._linked = tuple(self._linked_folders())

    def _linked_folders(self) -> Iterator[str]:
        """Find the folders that a kept link leads to. They are kept too, whatever `outputs` says."""
        top = self.listing.top
        for links in (top.with_name("output"), top) if self.outputs is not None else ():
            for path, info in jobfiles.walk(links, self._is_no_cache):
                is_link = not isinstance(info, OSError) and stat.S_ISLNK(info.st_mode)
                if is_link and (links != top or self.patterns.keep(path) or self.patterns.keep(f"{path}/")):
                    with contextlib.suppress(ValueError, OSError, RecursionError):
                        yield f"{self.listing.target_of(links / path).relative_to(top)}/"

    def entries(self, left_out: LeftOut) -> Iterator[Entry]:
        self.passed_over = 0
        if self.outputs != [] or self._linked:
            yield from replace(self.listing, wanted=self._wanted, enter=self._enters).entries(left_out)
        if self.outputs != []:
            ours = _SENT_OTHERWISE | (_FILLED_BY_US if self.baseline is None or self.writes_data else set())
            beside = replace(
                self.listing,
                top=self.listing.work,
                prefix=BESIDE,
                wanted=lambda path, info: path not in ours and self._is_new(path, info),
                enter=lambda folder, names: folder[:-1] not in ours and self._is_no_cache(folder, names),
            )
            yield from beside.entries(left_out)

    def removed(self, earlier: list[str]) -> list[str]:
        """List the files of its code that the job has deleted or moved, in this attempt or `earlier`."""
        had = [path.removeprefix("code/") for path in self.baseline or () if path.startswith("code/")]
        gone = (path for path in (*earlier, *had) if not os.path.lexists(self.listing.top / path))
        named = (
            path
            for path in gone
            if path == printable(path) and (self.outputs is None or self.patterns.keep(path))
        )
        return list(dict.fromkeys(named))

    def _is_no_cache(self, folder: str, names: list[str]) -> bool:
        name = folder[:-1].rpartition("/")[2]
        return (name not in CACHES and CACHE_MARKS.isdisjoint(names)) or self.patterns.name(name)

    def _enters(self, folder: str, names: list[str]) -> bool:
        return self._is_no_cache(folder, names) or any(one.startswith(folder) for one in self._linked)

    def _is_new(self, path: str, info: os.stat_result) -> bool:
        if self.baseline is None:
            return info.st_mtime_ns != 0  # Packed code has no times.
        return self.baseline.get(path) != _version(info)

    def _wanted(self, path: str, info: os.stat_result) -> bool:
        if not self._is_new(f"code/{path}", info):
            return False
        as_folder = stat.S_ISLNK(info.st_mode) and self.patterns.keep(f"{path}/")
        is_kept = (
            self.outputs is None or self.patterns.keep(path) or as_folder or path.startswith(self._linked)
        )
        self.passed_over += not is_kept
        return is_kept


def within_limit(
    entries: Iterator[Entry], sizes: list[int], limit_bytes: int, left_out: LeftOut
) -> Iterator[Entry]:
    """Yield the smallest files that fit in the limit together. `sizes` are those of all, in any order."""
    room, cut_at = limit_bytes, float("inf")
    for size in sorted(sizes) if sum(sizes) > limit_bytes else ():
        if size > room:
            cut_at = size
            break
        room -= size
    for entry in entries:
        if entry.size < cut_at:
            yield entry
        else:
            left_out.unsent.add(
                entry.name, f"over the limit of {show_bytes(limit_bytes)} for a working folder", entry.size
            )
