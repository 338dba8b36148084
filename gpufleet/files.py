"""Small files that must be whole after a crash, and the folders they live in."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

from gpufleet.errors import UserError


def data_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "gpufleet" / name


def write_private(path: Path, text: str, replace: bool = True) -> None:
    """Write `path` in one step, readable by its owner alone. Without `replace`, the first writer wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if replace:
        os.replace(file.name, path)
    else:
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
        os.unlink(file.name)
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


def relative_parts(path: str) -> list[str]:
    """Split a relative path, refusing one that could lead out of its folder."""
    parts = path.split("/")
    if len(path) > 1000 or "\0" in path or any(part in ("", ".", "..") for part in parts):
        raise UserError(f"{path!r:.80} is not a plain relative path of up to 1,000 characters")
    return parts
