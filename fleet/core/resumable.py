"""Receiving a file in as many requests as it takes."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from django.http import HttpRequest
from ninja import Field, Schema

from fleet.core import blobs, disk
from fleet.core.errors import Refusal, TooLarge
from gpufleet.units import MIB, show_bytes

KEEP_PARTIAL_S = 86400
# So that the sender of a large file never waits long for the last sync.
SYNC_EVERY_BYTES = 256 * MIB


class Whole(Schema):
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="Of the whole file.")
    size: int = Field(ge=0, description="Of the whole file, in bytes.")


class Rest(Whole):
    offset: int = Field(0, ge=0, description="Where in the file the body starts.")


class Received(Schema):
    received_bytes: int


def _partial(sender: str, whole: Whole) -> Path:
    return blobs.stored(f"incoming/{sender}.{whole.sha256}")


def received_bytes(sender: str, whole: Whole) -> int:
    """Say how much has come from this sender alone, so that knowing a hash never stands for the file."""
    with contextlib.suppress(FileNotFoundError):
        return min(whole.size, _partial(sender, whole).stat().st_size)
    return 0


def progress(sender: str, whole: Whole, has_it: bool, limit: int) -> Received:
    """Say where to go on from. A file that would be refused is refused now, before it is sent."""
    _check_size(whole, limit)
    have = whole.size if has_it else received_bytes(sender, whole)
    disk.check_room(whole.size - have)
    return Received(received_bytes=have)


def _check_size(whole: Whole, limit: int) -> None:
    if whole.size > limit:
        raise TooLarge(f"size: is over {show_bytes(limit)}; put the data on the hosts and give its path")


@contextlib.contextmanager
def receiving(
    request: HttpRequest, sender: str, rest: Rest, limit: int, has_it: Callable[[], bool]
) -> Iterator[None]:
    """Store the rest of a file as a blob, for the block to register. What came before a break is kept.

    One request at a time has the partial file. Others for the same file work on copies of it.
    """
    _check_size(rest, limit)
    path = _partial(sender, rest)
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        shared = held.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b"))
        is_ours = _take(shared, path)
        # Asked only now: a partial file is deleted after its blob is registered, so one of the two is seen.
        with blobs.nothing_deleted():
            if has_it() and blobs.blob_path(rest.sha256).exists():
                path.unlink() if is_ours else None
                yield
                return
        have = shared.seek(0, os.SEEK_END)
        if rest.offset > have or rest.offset + blobs.body_length(request, limit) != rest.size:
            raise Refusal(f"offset: the server has {have} bytes; send the rest of the file from there")
        file: IO[bytes] = shared
        if not is_ours:
            disk.check_room(rest.size)
            file = held.enter_context(tempfile.NamedTemporaryFile(dir=path.parent))
            path = Path(file.name)
        try:
            _write(request, rest, limit, shared, file)
        except (Refusal, OSError):
            path.unlink() if is_ours else None
            raise
        with blobs.nothing_deleted():
            blobs.keep(path, rest.sha256)
            try:
                yield
            finally:
                path.unlink() if is_ours else None


def _take(file: IO[bytes], path: Path) -> bool:
    """Lock a partial file for writing. Return False if another request has it, or has made it a blob."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        info = os.fstat(file.fileno())
        return info.st_nlink == 1 and os.path.samestat(info, path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _write(request: HttpRequest, rest: Rest, limit: int, start: IO[bytes], file: IO[bytes]) -> None:
    """Fill `file` with the start of `start`, which may be the same file, and the body. Check its hash."""
    digest = hashlib.sha256()
    start.seek(0)
    while block := start.read(min(MIB, rest.offset - start.tell())):
        digest.update(block)
        file.write(block) if file is not start else None
    for block in blobs.body_blocks(request, limit):
        digest.update(block)
        file.write(block)
        if file.tell() % SYNC_EVERY_BYTES < len(block):
            os.fsync(file.fileno())
    file.truncate()
    os.fsync(file.fileno())
    if digest.hexdigest() != rest.sha256:
        raise Refusal("sha256: is not that of the bytes sent; the file may have changed, so send it again")


def expire() -> None:
    """Delete the partial files that nobody has added to for a day."""
    for path in blobs.stored("incoming").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - KEEP_PARTIAL_S:
                path.unlink()
