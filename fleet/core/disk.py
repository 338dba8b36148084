"""Keeping a reserve of the server's disk free, so that its database can always be written."""

import contextlib
import errno
import os
import shutil

from django.conf import settings

from gpufleet.units import MIB, show_bytes

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Unless it is set, the reserve is the lesser of this size and this share of the disk.
RESERVE_BYTES, RESERVE_SHARE = 1024 * MIB, 0.05
BALLAST_BYTES = 32 * MIB
NEARLY_NOTHING_BYTES = 2 * MIB


class NoRoom(OSError):
    """Storing a file would use up the reserve."""


def room_bytes(spared: float = 1) -> int:
    """Return how much may still be stored, with this share of the reserve left free. It may be negative."""
    usage = shutil.disk_usage(settings.MEDIA_ROOT if settings.MEDIA_ROOT.exists() else settings.HOME)
    reserve = settings.DISK_RESERVE_BYTES or min(RESERVE_BYTES, RESERVE_SHARE * usage.total)
    return int(usage.free - spared * reserve)


def check_room(size_bytes: int) -> None:
    if size_bytes > 0 and size_bytes > (room := room_bytes()):
        has = show_bytes(max(0, room))
        raise NoRoom(
            errno.ENOSPC, f"The server's disk has room for {has}, and {show_bytes(size_bytes)} are needed."
        )


def explain(error: OSError) -> str:
    return str(error.strerror) if isinstance(error, NoRoom) else "The server's disk is full."


def keep_ballast() -> None:
    """Hold some space in a file, and give half of it back whenever something else has filled the disk."""
    path, usage = settings.HOME / "ballast", shutil.disk_usage(settings.HOME)
    with contextlib.suppress(OSError), open(path, "ab") as ballast:
        size = min(BALLAST_BYTES, int(RESERVE_SHARE * usage.total))
        if usage.free < NEARLY_NOTHING_BYTES:
            ballast.truncate(ballast.tell() // 2)
        elif ballast.tell() < size < usage.free / 3:
            os.posix_fallocate(ballast.fileno(), 0, size)
