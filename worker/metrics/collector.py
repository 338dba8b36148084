"""Adding the metrics that are found in a job's log and event files to its own metrics file."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from pydantic import BaseModel

from gpufleet.units import MIB
from worker.launch import jobfiles, saved_state
from worker.launch.metrics_file import MAX_BYTES
from worker.metrics import event_files
from worker.metrics.trainer_log import Point, TrainerLog
from worker.supervisor import processes
from worker.supervisor.folder import LaunchFolder

RECORDS_AT_ONCE = 5000
MOST_FILES = MOST_NAMES = 1000
# Searching for event files may take these shares of a core and, on a slow disk, of the time.
CPU_SHARE, TIME_SHARE = 0.02, 0.2


class Position(BaseModel):
    """How far each source has been read. It is saved, so that a restarted worker repeats nothing."""

    log: int = 0
    trainer: TrainerLog = TrainerLog()
    files: dict[str, int] = {}
    folder_of: dict[str, str] = {}
    """By tag, the first folder to have had it."""
    own: int = 0
    own_names: set[str] = set()
    """The metrics that the job reports itself."""


class Collector:
    def __init__(self, folder: LaunchFolder, job_uid: int | None, workdir: str | None) -> None:
        self._folder, self._uid = folder, job_uid
        self._shared = Path(workdir).resolve() if workdir else None
        self._at = saved_state.parsed(Position, folder.read("collected")) or Position()
        self._lock, self._search_due_s, self._pids = threading.Lock(), 0.0, set[int]()

    def collect(self, is_end: bool = False) -> None:
        """Add what is new: some of it while the job runs, and all of it at its end."""
        with self._lock:
            if is_end or time.monotonic() >= self._search_due_s:
                began_s, began_cpu_s = time.monotonic(), time.thread_time()
                self._search()
                took_s, cpu_s = time.monotonic() - began_s, time.thread_time() - began_cpu_s
                self._search_due_s = time.monotonic() + max(cpu_s / CPU_SHARE, took_s / TIME_SHARE)
            while self._add_some(is_end) and is_end:
                pass

    def _add_some(self, is_end: bool) -> bool:
        """Return whether any source had more."""
        before = self._at.log, dict(self._at.files)
        points = [*self._from_log(is_end), *self._from_event_files()]
        # A job that writes its metrics file anew would have these sent again each time.
        if points and not self._folder.has("metrics") and self._append(points):
            self._folder.write("collected", self._at.model_dump(mode="json"), durable=False)
        return before != (self._at.log, self._at.files)

    def _append(self, points: list[Point]) -> bool:
        if not (file := jobfiles.open_inside(self._folder.metrics, self._folder.work, self._uid)):
            return False
        with file, open(f"/proc/self/fd/{file.fileno()}", "ab", buffering=0) as end:
            file.seek(self._at.own)
            own = file.read(MAX_BYTES)
            names = {name.decode(errors="replace") for name in re.findall(rb'"([^"]{1,200})"\s*:', own)}
            self._at.own_names |= names - {"step", "epoch"} if len(self._at.own_names) < MOST_NAMES else set()
            new = (
                {name: one for name, one in point.items() if name not in self._at.own_names}
                for point in points
            )
            lines = [json.dumps(point).encode() + b"\n" for point in new if point.keys() - {"step"}]
            if file.tell() <= MAX_BYTES:
                end.write(b"".join(lines))
            self._at.own = end.tell()
        return True

    def _from_log(self, is_end: bool) -> list[Point]:
        if not (log := jobfiles.open_inside(self._folder.log, self._folder.path, None)):
            return []
        with log:
            text = os.pread(log.fileno(), MIB, self._at.log)
        is_end &= len(text) < MIB
        # The last line may be unfinished. A blanked bar is known by the \r after it, which is read twice.
        whole = (
            len(text) if is_end else max(text.rfind(b"\r"), text.rfind(b"\n") + 1) or len(text) // MIB * MIB
        )
        self._at.log += whole
        return self._at.trainer.read(text[:whole] + text[whole:][:1], is_end)

    def _search(self) -> None:
        """Note the event files that this launch has written, and not those that it found there."""
        folder = self._folder
        since_ns = (folder.path / "started.json").stat().st_mtime_ns
        if self._shared:
            self._pids |= {process.pid for process in processes.marked_with(folder.path.name)}
        for top in (self._shared or folder.code, folder.output, folder.checkpoint):
            for path in event_files.find(top):
                with contextlib.suppress(OSError):
                    is_new = str(path) not in self._at.files and path.lstat().st_mtime_ns >= since_ns
                    is_wanted = is_new and len(self._at.files) < MOST_FILES and str(path).isprintable()
                    if is_wanted and (top != self._shared or self._is_own(path)):
                        self._at.files[str(path)] = 0

    def _is_own(self, path: Path) -> bool:
        """Tell this job's file from another job's in the same folder, by the process that writes it."""
        if pid := re.search(r"\.(\d+)\.\d+(\.v2)?$", path.name):
            return int(pid[1]) in self._pids and f".{os.uname().nodename}." in path.name
        descriptors = (link for pid in self._pids for link in Path(f"/proc/{pid}/fd").glob("*"))
        return any(os.path.realpath(link) == str(path) for link in descriptors)

    def _from_event_files(self) -> Iterator[Point]:
        for name, offset in self._at.files.items():
            path = Path(name)
            top = self._folder.work if path.is_relative_to(self._folder.work) else self._shared
            if top and (file := jobfiles.open_inside(path, top, self._uid)):
                with file:
                    scalars, self._at.files[name] = event_files.read(file, offset, RECORDS_AT_ONCE)
                for step, same in groupby(scalars, lambda scalar: scalar[0]):
                    yield {"step": step} | {
                        self._name_of(tag, path.parent): value for _, tag, value in same if tag != "step"
                    }

    def _name_of(self, tag: str, folder: Path) -> str:
        """Keep apart runs that share a tag, such as Keras's train and validation, by their folders' names."""
        first = (
            self._at.folder_of.setdefault(tag, str(folder)) if len(self._at.folder_of) < MOST_NAMES else ""
        )
        return tag if first in ("", str(folder)) else f"{folder.name}/{tag}"
