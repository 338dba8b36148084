"""Freezing a code folder into an archive."""

import contextlib
import gzip
import json
import os
import re
import subprocess
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from gpufleet.errors import UserError
from gpufleet.files import relative_parts
from gpufleet.units import MIB, show_bytes

MAX_CODE_BYTES = 512 * MIB
MAX_DEPTH = 100
IGNORE_FILES = (".gitignore", ".gpufleetignore")
_NEVER = (".git", "__pycache__")

_Rules = list[tuple[Path, GitIgnoreSpec]]


def pack_folder(
    folder: Path, archive: IO[bytes], added: Mapping[str, Path] = {}, without: Collection[Path] = ()
) -> None:
    """Write a .tar.gz whose bytes depend on the files' names, modes and contents alone.

    `added` has further files, by their names in it. `without` has folders to leave out.
    """
    if not folder.is_dir():
        raise UserError(f"code: {folder} is not a folder; give one, relative to the job file")
    try:
        paths = _within_limit(folder := folder.resolve(), without)
        with (
            gzip.GzipFile("", "wb", compresslevel=3, fileobj=archive, mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w") as tar,
        ):
            for path in paths:
                tar.add(path, path.relative_to(folder).as_posix(), recursive=False, filter=_anonymous)
            for name, path in added.items():
                tar.add(path, name, filter=_anonymous)
    except OSError as error:
        raise UserError(f"code: {error}; make it readable, or list it in .gpufleetignore") from None


def _within_limit(folder: Path, without: Collection[Path]) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = 0
    by_git = _ignored_by_git(folder)
    for path in _walk(folder, _inherited(folder, _names_for(by_git)), by_git):
        if any(map(path.is_relative_to, without)):
            continue
        if path.is_symlink() and (path.readlink().is_absolute() or not _leads_inside(path, folder)):
            raise UserError(
                f"code: the link {path} leads out of the folder or is absolute; "
                "list it in .gpufleetignore, or run in place with workdir"
            )
        sizes[path] = path.lstat().st_size
        total += sizes[path]
        if total > MAX_CODE_BYTES:
            raise _too_large(str(folder), {path.relative_to(folder): size for path, size in sizes.items()})
    return list(sizes)


def left_out(folder: Path, names: Iterable[str]) -> list[str]:
    """Return those of these paths in a folder that are there, but would be left out of its archive."""
    top = folder.resolve()
    there = {
        name: path
        for name in names
        if (path := Path(os.path.normpath(top / name))) != top and os.path.lexists(path)
    }
    packed = set(_within_limit(top, ())) if there else set()
    return sorted(name for name, path in there.items() if path.is_relative_to(top) and path not in packed)


def _too_large(folder: str, sizes: dict[Path, int]) -> UserError:
    biggest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    names = ", ".join(f"{path} ({show_bytes(sizes[path])})" for path in biggest)
    return UserError(
        f"code: {folder} is over {show_bytes(MAX_CODE_BYTES)}. Among its biggest files: {names}. "
        "List what the job doesn't need in .gpufleetignore."
    )


def select(sizes: dict[str, int], ignore_files: dict[str, str]) -> list[str]:
    """List what `pack_folder` would take of a folder that is known only by its listing, as in a browser."""

    @cache
    def rules_in(folder: Path) -> _Rules | None:
        """Return the ignore rules that hold in a folder, or None if the folder is left out."""
        rules: _Rules | None = []
        if folder.parts:
            rules = rules_in(folder.parent)
            if rules is None or _ignored(folder, True, rules) or str(folder / "pyvenv.cfg") in sizes:
                return None
        texts = (ignore_files.get(str(folder / name), "") for name in IGNORE_FILES)
        return [*(rules or ()), *((folder, _parse(text)) for text in texts if text)]

    paths = {Path(*relative_parts(name)): size for name, size in sizes.items()}
    if any(len(path.parts) > MAX_DEPTH for path in paths):
        raise UserError(f"code: has folders nested over {MAX_DEPTH} deep; pick another folder")
    kept = {
        path: size
        for path, size in paths.items()
        if (rules := rules_in(path.parent)) is not None and not _ignored(path, False, rules)
    }
    if sum(kept.values()) > MAX_CODE_BYTES:
        raise _too_large("the folder", kept)
    return sorted(map(str, kept))


def _parse(text: str) -> GitIgnoreSpec:
    """Parse an ignore file. Skip a line that is no pattern, as git does."""
    lines = []
    for line in text.removeprefix("\ufeff").splitlines():
        with contextlib.suppress(ValueError, re.error):
            GitIgnoreSpec.from_lines([line])
            lines.append(line)
    return GitIgnoreSpec.from_lines(lines)


def _ignored_by_git(folder: Path) -> set[Path] | None:
    """Ask git what it ignores. Return None outside a repository, or if it ignores the folder itself."""
    argv = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listed = subprocess.run(argv, cwd=folder, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    ignored = {folder / os.fsdecode(name) for name in listed.split(b"\0") if name}
    # A folder that only holds ignored files is listed along with them, but is not ignored itself.
    ignored -= {parent for path in ignored for parent in path.parents}
    return None if folder in ignored else ignored


def _names_for(by_git: set[Path] | None) -> tuple[str, ...]:
    return IGNORE_FILES if by_git is None else (".gpufleetignore",)


def _own_rules(folder: Path, names: tuple[str, ...]) -> _Rules:
    files = (folder / name for name in names)
    return [(folder, _parse(_read(file))) for file in files if file.is_file()]


def _read(file: Path) -> str:
    raw = file.read_bytes()
    return raw.decode(json.detect_encoding(raw), "replace")


def _inherited(folder: Path, names: tuple[str, ...]) -> _Rules:
    """Collect the rules from above `folder` in its repository, but none that would leave it out whole."""
    chain = [folder, *folder.parents]
    top = next((at for at, one in enumerate(chain) if (one / ".git").exists()), 0)
    rules = [rule for parent in reversed(chain[1 : top + 1]) for rule in _own_rules(parent, names)]
    return [rule for rule in rules if not _ignored(folder, True, [rule])]


def _leads_inside(link: Path, folder: Path) -> bool:
    return Path(os.path.realpath(link)).is_relative_to(folder.resolve())


def _walk(folder: Path, rules: _Rules, by_git: set[Path] | None) -> Iterator[Path]:
    rules = [*rules, *_own_rules(folder, _names_for(by_git))]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if _ignored(path, is_folder, rules, otherwise=path in (by_git or ())):
            continue
        if is_folder and not (path / "pyvenv.cfg").exists():
            yield path
            yield from _walk(path, rules, _ignored_by_git(path) if (path / ".git").exists() else by_git)
        elif path.is_symlink() or path.is_file():
            yield path


def _ignored(path: Path, is_folder: bool, rules: _Rules, otherwise: bool = False) -> bool:
    if path.name in _NEVER:
        return True
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(base).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return otherwise


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry
