"""Reading files that a job wrote, without being led by it to files that it couldn't read itself."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def open_inside(path: Path, folder: Path, uid: int | None) -> BinaryIO | None:
    """Open `path` if it is a plain file, owned by `uid`, that resolves inside `folder`, or return None."""
    try:
        # O_PATH opens nothing yet, so a device or a pipe is harmless; the checks hold for this very inode.
        handle = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        info = os.fstat(handle)
        inside = Path(os.readlink(f"/proc/self/fd/{handle}")).is_relative_to(folder)
        if inside and stat.S_ISREG(info.st_mode) and uid in (None, info.st_uid):
            return open(f"/proc/self/fd/{handle}", "rb")
        return None
    except OSError:
        return None
    finally:
        os.close(handle)


def walk(folder: Path) -> Iterator[Path]:
    """Yield everything under `folder` but its real subfolders."""
    for parent, folders, files in os.walk(folder):
        linked = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in sorted([*files, *linked]))
