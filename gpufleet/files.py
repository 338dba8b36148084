"""Small files that must be whole after a crash, and the folders they live in."""

import fcntl
import os
import tempfile
from pathlib import Path

from gpufleet.errors import UserError


def data_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "gpufleet" / name


def write_private(path: Path, text: str) -> None:
    """Replace `path` in one step, readable by its owner alone."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def lock_home(home: Path, program: str, mode: int = 0o700) -> None:
    """Create `home`, and hold it until this process ends."""
    try:
        home.mkdir(mode=mode, parents=True, exist_ok=True)
        descriptor = os.open(home / f"{program}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"Another {program} is using {home}. Stop it, or give another --home.") from None
    except OSError as error:
        raise UserError(f"Can't use {home} ({error.strerror}). Give another --home.") from None


def relative_parts(path: str) -> list[str]:
    """The parts of a path that can't lead out of its folder."""
    parts = path.split("/")
    if len(path) > 1000 or "\0" in path or any(part in ("", ".", "..") for part in parts):
        raise UserError(f"{path!r:.80} is not a plain relative path of up to 1,000 characters")
    return parts
