"""Freezing a code folder into an archive."""

import gzip
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from gpufleet import textfiles
from gpufleet.errors import UserError
from gpufleet.units import MIB, show_bytes

MAX_CODE_BYTES = 512 * MIB
IGNORE_FILES = (".gitignore", ".gpufleetignore")
_NEVER = (".git", "__pycache__")

_Rules = list[tuple[Path, GitIgnoreSpec]]


def pack_folder(folder: Path, archive: IO[bytes]) -> None:
    """Write a .tar.gz whose bytes depend on the files' names, modes and contents alone."""
    if not folder.is_dir():
        raise UserError(f"code: {folder} is not a folder; give one, relative to the job file")
    try:
        paths = _within_limit(folder)
        with (
            gzip.GzipFile("", "wb", compresslevel=3, fileobj=archive, mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w") as tar,
        ):
            for path in paths:
                tar.add(path, path.relative_to(folder).as_posix(), recursive=False, filter=_anonymous)
    except OSError as error:
        raise UserError(f"code: {error}; make it readable, or list it in .gpufleetignore") from None


def _within_limit(folder: Path) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = 0
    for path in _walk(folder, []):
        if path.is_symlink() and (path.readlink().is_absolute() or not _leads_inside(path, folder)):
            raise UserError(
                f"code: the link {path} leads out of the folder or is absolute; "
                "list it in .gpufleetignore, or run in place with workdir"
            )
        sizes[path] = path.lstat().st_size
        total += sizes[path]
        if total > MAX_CODE_BYTES:
            biggest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
            names = ", ".join(f"{p.relative_to(folder)} ({show_bytes(sizes[p])})" for p in biggest)
            raise UserError(
                f"code: {folder} is over {show_bytes(MAX_CODE_BYTES)}. Among its biggest files: {names}. "
                "List what the job doesn't need in .gpufleetignore."
            )
    return list(sizes)


def _leads_inside(link: Path, folder: Path) -> bool:
    return Path(os.path.realpath(link)).is_relative_to(folder.resolve())


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    for file in (folder / name for name in IGNORE_FILES):
        if file.is_file():
            lines = textfiles.decode(file.read_bytes()).splitlines()
            rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name in _NEVER or _ignored(path, is_folder, rules):
            continue
        if is_folder and not (path / "pyvenv.cfg").exists():
            yield path
            yield from _walk(path, rules)
        elif path.is_symlink() or path.is_file():
            yield path


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return False


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry
