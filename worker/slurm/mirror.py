"""Keeping two nodes' copies of a job's folder alike, in place of the shared disk that a script counts on."""

import contextlib
import filecmp
import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from worker.launch import jobfiles
from worker.slurm.channel import Channel

CHUNK_BYTES = 1024**2
_ARRIVING = ".gpufleet-arriving"
_FOLDER: list[int] = []


class Mirror:
    """One end of it. `_known` has each path's version here, as of when both ends last had the same."""

    def __init__(self, root: Path, channel: Channel, other: str, skipped: Collection[Path] = ()) -> None:
        self._root, self._channel, self._other, self._skipped = root, channel, other, skipped
        self._known = self._list()
        self._at_start = dict(self._known)

    def _list(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}

        def enter(folder: str, names: list[str]) -> bool:
            if is_wanted := not folder.endswith("__pycache__/"):
                found[folder[:-1]] = _FOLDER
            return is_wanted

        for path, info in jobfiles.walk(self._root, enter):
            is_plain = not isinstance(info, OSError) and (
                stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)
            )
            if is_plain and self._root / path not in self._skipped and not path.startswith(_ARRIVING):
                found[path] = self._version(path) or _FOLDER
        return found

    def _version(self, path: str) -> list[int] | None:
        try:
            info = os.lstat(self._root / path)
        except OSError:
            return None
        return _FOLDER if stat.S_ISDIR(info.st_mode) else jobfiles.version_of(info)

    def send_changes(self) -> None:
        now = self._list()
        for path in sorted(self._known.keys() - now.keys(), reverse=True):
            self._channel.send("gone", path)
            del self._known[path]
        for path, version in sorted(now.items()):
            if version != self._known.get(path):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._send(path, self._root / path)
                    self._known[path] = version
        self._channel.send("end", "")

    def _send(self, path: str, file: Path) -> None:
        if file.is_symlink():
            self._channel.send("link", path, os.readlink(file))
        elif file.is_dir():
            self._channel.send("folder", path)
        else:
            with file.open("rb") as opened:
                info = os.fstat(opened.fileno())
                self._channel.send("file", path, info.st_mode, info.st_mtime_ns)
                while chunk := opened.read(min(CHUNK_BYTES, max(0, info.st_size - opened.tell()))):
                    self._channel.send(chunk)
                self._channel.send(b"")

    def receive_changes(self) -> list[str]:
        """Apply the other end's changes. Return the paths that both changed; its copy goes beside ours."""
        clashes = []
        while (message := self._channel.receive())[0] != "end":
            kind, path, *details = message
            target, is_untouched = self._root / path, self._version(path) == self._known.get(path)
            if kind == "gone":
                with contextlib.suppress(OSError):
                    if is_untouched:
                        target.rmdir() if self._known.get(path) == _FOLDER else target.unlink()
                self._known.pop(path, None)
                continue
            if kind == "folder":
                target.mkdir(parents=True, exist_ok=True)
            else:
                arrived = self._receive(kind, details)
                if not (is_untouched or self._version(path) is None or _is_same(arrived, target)):
                    clashes.append(path)
                    target = target.with_name(f"{target.name}.from-{self._other}")
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(arrived, target)
            self._known[str(target.relative_to(self._root))] = self._version(str(target)) or _FOLDER
        return clashes

    def _receive(self, kind: str, details: list[int | str]) -> Path:
        arriving = self._root / f"{_ARRIVING}-{self._other}"
        if kind == "link":
            arriving.symlink_to(str(details[0]))
            return arriving
        with arriving.open("wb") as file:
            while chunk := self._channel.receive()[0]:
                file.write(chunk)
        arriving.chmod(stat.S_IMODE(int(details[0])))
        os.utime(arriving, ns=(int(details[1]), int(details[1])))
        return arriving

    def drop_copies(self) -> None:
        """Delete the files that the other end has too, so that the job's artifacts list each once."""
        for path, version in self._known.items():
            if version not in (_FOLDER, self._at_start.get(path)) and self._version(path) == version:
                with contextlib.suppress(OSError):
                    (self._root / path).unlink()


def _is_same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    filecmp.clear_cache()
    return filecmp.cmp(one, other, shallow=False)
