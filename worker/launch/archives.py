"""Unpacking a user's tar archive, perhaps as root.

tarfile's `data` filter is missing before Python 3.11.4, as on Debian 12, and long chains of links get past
it before 3.11.13. Here links are made last, so nothing is ever written through one.
"""

import errno
import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from gpufleet.errors import UserError
from gpufleet.units import MIB, show_bytes

_CLASHES = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ENOENT, errno.EMLINK)


def unpack(archive: Path, target: Path) -> None:
    """Unpack `archive` into the empty folder `target`, refusing anything that leads out of it."""
    try:
        with tarfile.open(archive) as tar:
            size = sum(member.size for member in tar)
            # tarfile takes a damaged header for the end. Reading on also has the checksum checked.
            if tar.fileobj and tar.fileobj.read(MIB).strip(b"\0"):
                raise ValueError("it is damaged")
            if size > shutil.disk_usage(target).free:
                raise UserError(f"Its code unpacks to {show_bytes(size)}, more than this node's free disk.")
            for member in tar:
                _write(tar, member, target)
            _make_links([member for member in tar if member.issym()], target)
    except (tarfile.TarError, EOFError, ValueError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise _refusal(error) from None
    except OSError as error:
        if error.errno is None:  # From gzip or bzip2.
            raise _refusal(error) from None
        if error.errno in _CLASHES:
            raise _refusal(f"{error.strerror}: {os.path.basename(error.filename)!r:.80}") from None
        raise


def _refusal(why: object) -> UserError:
    return UserError(f"Its code could not be unpacked: {why}. Upload a plain tar archive.")


def _place(name: str, target: Path) -> Path:
    parts = PurePosixPath(name.lstrip("/")).parts
    if ".." in parts or len(parts) > 200:
        raise ValueError(f"{name!r:.80} leads out of the folder, or is nested too deep")
    return target.joinpath(*parts)


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    path = _place(member.name, target)
    (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if member.islnk():
        if not (source := _place(member.linkname, target)).is_file():
            raise ValueError(f"{member.name!r:.80} is a hard link to no file")
        if source != path:
            path.unlink(missing_ok=True)
            os.link(source, path)
    elif member.isfile() and (content := tar.extractfile(member)):
        with content, path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(member.mode & (0o755 if member.mode & 0o100 else 0o644) | 0o600)
        os.utime(path, (member.mtime, member.mtime))
    elif not (member.isdir() or member.issym()):
        raise ValueError(f"{member.name!r:.80} is a device or a pipe")


def _make_links(members: list[tarfile.TarInfo], target: Path) -> None:
    """Create the symbolic links. Every folder exists by now, so no link can take a folder's place."""
    links = {_place(member.name, target): member for member in members}
    for path, member in links.items():
        path.symlink_to(member.linkname)
    for path, member in links.items():
        if os.path.isabs(member.linkname) or not _leads_inside(path, target):
            raise ValueError(f"the link {member.name!r:.80} leads out of the folder")


def _leads_inside(link: Path, folder: Path) -> bool:
    try:
        return Path(os.path.realpath(link)).is_relative_to(folder.resolve())
    except RecursionError:
        return False
