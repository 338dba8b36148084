"""A file of byte records, and the cache of such files.

The layout is the records, their offsets, notes in JSON, and a footer that states the file's size.
"""

import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

CACHE_BYTES = 20 * 1024**3
_MAGIC = b"gpufleet-samples-1"
_OFFSET = struct.Struct("<Q")
# The number of records, where the offsets start, the file's size, and the magic.
_FOOTER = struct.Struct(f"<QQQ{len(_MAGIC)}s")

Notes = dict[str, Any]


class Damaged(Exception):
    """The file is not one that `pack` finished."""


class Packed:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size < _FOOTER.size:
                raise Damaged
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._count, self._index, stated_size, magic = _FOOTER.unpack_from(self._map, size - _FOOTER.size)
        if (stated_size, magic) != (size, _MAGIC):
            raise Damaged
        self.path = path
        notes_start = self._index + (self._count + 1) * _OFFSET.size
        self.notes: Notes = json.loads(self._map[notes_start : -_FOOTER.size])

    def __len__(self) -> int:
        return int(self._count)

    @property
    def longest_bytes(self) -> int:
        return int(np.diff(np.frombuffer(self._map, "<u8", self._count + 1, self._index)).max(initial=0))

    def __getitem__(self, index: int) -> bytes:
        if not 0 <= index < self._count:
            raise IndexError(index)
        start, end = struct.unpack_from("<QQ", self._map, self._index + index * _OFFSET.size)
        return self._map[start:end]


def pack(path: Path, records: Iterable[bytes], notes: Notes) -> None:
    """Write the file atomically. `notes` is read after the last record, so that it may hold counts."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as offsets:
            offsets.write(_OFFSET.pack(0))
            for record in records:
                file.write(record)
                offsets.write(_OFFSET.pack(file.tell()))
            count, index = offsets.tell() // _OFFSET.size - 1, file.tell()
            offsets.seek(0)
            shutil.copyfileobj(offsets, file)
            file.write(json.dumps(notes).encode())
            file.write(_FOOTER.pack(count, index, file.tell() + _FOOTER.size, _MAGIC))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cached(key: object, records: Callable[[Notes], Iterable[bytes]]) -> Packed:
    """Return the records that `key` stands for, packing them now if the cache has no sound file of them.

    `key` is JSON, and must hold all that the records depend on. `records` may fill in the notes.
    """
    folder = cache_folder()
    path = folder / f"{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()}.samples"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError, Damaged):
            os.utime(path)
            return Packed(path)
        _evict_oldest(folder)
        notes: Notes = {}
        pack(path, records(notes), notes)
        return Packed(path)


def cache_folder() -> Path:
    """Return the account's cache folder, or a temporary one if the account has no home."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gpufleet" / "samples"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    metrics = os.environ.get("GPUFLEET_METRICS_FILE")
    return Path(tempfile.mkdtemp(dir=metrics and Path(metrics).with_name("data")))


def _evict_oldest(folder: Path) -> None:
    """Drop the files used longest ago. A process that has one open keeps reading it."""
    with contextlib.suppress(FileNotFoundError):
        kept_bytes = 0
        for path in sorted(folder.glob("*.samples"), key=lambda path: -path.stat().st_mtime):
            kept_bytes += path.stat().st_size
            if kept_bytes > CACHE_BYTES:
                path.unlink()
