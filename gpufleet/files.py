"""Small files that must be whole after a crash, and the folders they live in."""

import contextlib
import fcntl
import os
import resource
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gpufleet.errors import UserError

MAX_PATH_CHARS = 1000
# With the folder of a rank or a parent job before it.
MAX_STORED_PATH_CHARS = 1200


def data_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "gpufleet" / name


def write_private(path: Path, text: str, replace: bool = True) -> None:
    """Write `path` in one step, readable by its owner alone. Without `replace`, the first writer wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            (os.replace if replace else os.link)(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Flush a folder's entries, so that a power cut can't take a new file's name away."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def lock_home(home: Path, program: str, mode: int = 0o700, shared: bool = False) -> None:
    """Create `home`, and hold it until this process ends."""
    try:
        home.mkdir(mode=mode, parents=True, exist_ok=True)
        descriptor = os.open(home / f"{program}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another {program} is using {home}. Stop it, or give another --home.") from None
    except OSError as error:
        raise UserError(f"Can't use {home} ({error.strerror}). Give another --home.") from None


def raise_open_file_limit() -> None:
    """Allow this process as many open files as the system lets it have."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def make_links(links: Mapping[Path, str], top: Path) -> None:
    """Create symbolic links under `top`, after its files. Any that would lead out of it is left out."""
    real_top, made = top.resolve(), []
    for path, target in links.items():
        parent = real_top / path.parent.relative_to(top)
        if os.path.realpath(parent) == str(parent) and (path.is_symlink() or not path.is_dir()):
            parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(target)
            made.append(path)
    for path in [path for path in made if not Path(os.path.realpath(path)).is_relative_to(real_top)]:
        path.unlink()


def relative_parts(path: str, most_chars: int = MAX_PATH_CHARS) -> list[str]:
    """Split a relative path, refusing one that could lead out of its folder."""
    parts = path.split("/")
    if len(path) > most_chars or "\0" in path or any(part in ("", ".", "..") for part in parts):
        raise UserError(f"{path!r:.80} is not a plain relative path of up to 1,000 characters")
    return parts
