"""Reading files that a job wrote, without being led by it to files that it couldn't read itself."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gpufleet.files import MAX_PATH_CHARS

# These say nothing about the file, and pass.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def open_own(path: Path | str, folder: Path, uid: int | None) -> BinaryIO:
    """Open `path` if it is a plain file, owned by `uid`, that lies inside `folder`, or raise `OSError`."""
    # O_PATH opens nothing yet, so a device or a pipe is harmless; the checks hold for this very inode.
    handle = os.open(path, os.O_PATH)
    try:
        info = os.fstat(handle)
        inside = os.readlink(f"/proc/self/fd/{handle}").startswith(f"{folder}/")
        if not (inside and stat.S_ISREG(info.st_mode) and uid in (None, info.st_uid)):
            raise PermissionError(errno.EPERM, "it is not a file of the job's own account")
        return open(f"/proc/self/fd/{handle}", "rb")
    finally:
        os.close(handle)


def open_inside(path: Path | str, folder: Path, uid: int | None) -> BinaryIO | None:
    """Do as `open_own`, but return None for a file that is missing or not the job's."""
    try:
        return open_own(path, folder, uid)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return None


def walk(
    top: Path, enter: Callable[[str, list[str]], bool] = lambda folder, names: True
) -> Iterator[tuple[str, os.stat_result | OSError]]:
    """Yield the path within `top` of all but its real subfolders, each with its status or what went wrong.

    `enter` is given each subfolder's path and entries. This does not recurse, so any depth is safe.
    """
    folders = [""] if top.is_dir() and not top.is_symlink() else []
    while folders:
        folder = folders.pop()
        try:
            if len(folder) > MAX_PATH_CHARS:
                raise OSError(errno.ENAMETOOLONG, f"its path is over {MAX_PATH_CHARS:,} characters")
            names = sorted(os.listdir(f"{top}/{folder}"))
        except OSError as error:
            yield folder, _unless_shortage(error)
            continue
        for name in names if not folder or enter(folder, names) else ():
            try:
                info = os.lstat(f"{top}/{folder}{name}")
            except OSError as error:
                yield folder + name, _unless_shortage(error)
                continue
            if stat.S_ISDIR(info.st_mode):
                folders.append(f"{folder}{name}/")
            else:
                yield folder + name, info


def _unless_shortage(error: OSError) -> OSError:
    if error.errno in SHORTAGES:
        raise error
    return error


def version_of(info: os.stat_result) -> list[int]:
    """Return what changes when a file is written or replaced."""
    return [info.st_size, info.st_mtime_ns, info.st_ino]
