"""Finding what a job has created or changed in its own folder."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from gpufleet import output_patterns
from gpufleet.units import show_bytes
from worker.launch import jobfiles
from worker.launch.file_listing import Entry, LeftOut, Listing
from worker.supervisor.folder import LaunchFolder

CACHES = frozenset((".git", ".cache", "__pycache__", ".ipynb_checkpoints", "node_modules", ".triton", ".nv"))
# A folder with one of these is a virtual environment, a conda environment, or declares itself a cache.
CACHE_MARKS = frozenset(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
_OURS = frozenset(("code", "data", "inputs", "output", "checkpoint", "metrics.jsonl"))
BESIDE = "beside-workdir/"


def record_baseline(folder: LaunchFolder, restored: Collection[str], borrowed: Collection[str]) -> None:
    """Note the files that are not to be sent unless they change: the code, and other nodes' saves."""
    versions = {
        path: jobfiles.version_of(info)
        for top in (folder.code, folder.checkpoint)
        for within, info in jobfiles.walk(top)
        if not isinstance(info, OSError)
        and ((path := f"{top.name}/{within}") in borrowed or (top == folder.code and path not in restored))
    }
    if versions:
        folder.write("baseline", versions)


@dataclass
class Workdir:
    """Lists the working folder's new and changed files, and any that the job put beside that folder."""

    listing: Listing
    baseline: dict[str, list[int]] | None
    """None for a launch that an older worker started."""
    patterns: list[str] | None
    unmatched: set[str] = field(init=False)
    passed_over: int = 0
    """Files that no pattern named."""

    def __post_init__(self) -> None:
        self._all = output_patterns.parse(self.patterns or [])
        self._each = {
            one: output_patterns.parse([one]) for one in self.patterns or [] if not one.startswith("!")
        }
        self.unmatched = set(self._each)
        if self.patterns and not self._each:  # Exceptions alone: all but these.
            self._all = output_patterns.parse(["*", *self.patterns])

    def entries(self, left_out: LeftOut) -> Iterator[Entry]:
        self.passed_over = 0
        if self.patterns != []:
            yield from replace(self.listing, wanted=self._wanted, enter=self._enters).entries(left_out)
        if self.patterns is None:
            beside = replace(
                self.listing,
                top=self.listing.work,
                prefix=BESIDE,
                wanted=lambda path, _: path not in _OURS,
                enter=lambda folder, names: folder[:-1] not in _OURS and self._enters(folder, names),
            )
            yield from beside.entries(left_out)

    def _enters(self, folder: str, names: list[str]) -> bool:
        """Pass over a cache or an environment, unless a pattern has its name."""
        name = folder[:-1].rpartition("/")[2]
        is_cache = name in CACHES or not CACHE_MARKS.isdisjoint(names)
        return not is_cache or any(name in pattern.split("/") for pattern in self._each)

    def _wanted(self, path: str, info: os.stat_result) -> bool:
        if self.baseline is None:
            is_new = info.st_mtime_ns != 0  # Packed code has no times.
        else:
            is_new = self.baseline.get(f"code/{path}") != jobfiles.version_of(info)
        if not (is_new and self.patterns):
            return is_new
        self.unmatched -= {one for one in self.unmatched if self._each[one].match_file(path)}
        self.passed_over += not (is_named := self._all.match_file(path))
        return is_named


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
