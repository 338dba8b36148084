"""Streaming request bodies into the file store, and files out of it."""

import fcntl
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings
from django.core.files.storage import default_storage
from django.http import FileResponse, HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header

from fleet.core import disk
from fleet.core.errors import LengthRequired, OutOfRange, TooLarge
from gpufleet.errors import InvalidInput
from gpufleet.files import sync_folder
from gpufleet.units import MIB, show_bytes

_DELETION_LOCK = "deletion.lock"
# A stalled download holds up to two of these in memory.
SENT_AT_ONCE = 128 * 1024
BINARY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def stored(name: str) -> Path:
    return Path(default_storage.path(name))


def blob_path(sha256: str) -> Path:
    return Path(f"{settings.MEDIA_ROOT}/blobs/{sha256[:2]}/{sha256}")


def body_length(request: HttpRequest, limit: int) -> int:
    if not request.headers.get("Content-Length"):
        why = "so that a cut-off upload can be told from a whole one"
        raise LengthRequired(f"Content-Length: is required, {why}")
    length = int(request.headers["Content-Length"])
    if length > limit:
        raise TooLarge(f"body: is over {show_bytes(limit)}; put the data on the hosts and give its path")
    return length


def body_blocks(request: HttpRequest, limit: int) -> Iterator[bytes]:
    left = body_length(request, limit)
    while left:
        disk.check_room(left)
        if not (block := request.read(min(MIB, left))):
            raise InvalidInput(("body", "ended before its Content-Length; send it again"))
        left -= len(block)
        yield block


@contextmanager
def received(blocks: Iterable[bytes]) -> Iterator[tuple[Path, str, int]]:
    """Write the blocks safely to a temporary file. Yield its path (for `keep`), SHA-256 and size."""
    incoming = stored("incoming")
    incoming.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    descriptor, name = tempfile.mkstemp(dir=incoming)
    try:
        with open(descriptor, "wb") as file:
            for block in blocks:
                digest.update(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        yield Path(name), digest.hexdigest(), size
    finally:
        Path(name).unlink(missing_ok=True)


@contextmanager
def nothing_deleted() -> Iterator[None]:
    """Keep every stored file for now: a backup is reading them, or a new row is about to name one."""
    with open(settings.HOME / _DELETION_LOCK, "a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@contextmanager
def deleting() -> Iterator[bool]:
    """Yield whether stored files may be deleted now. If so, `nothing_deleted` waits until the end."""
    with open(settings.HOME / _DELETION_LOCK, "a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            may_delete = False
        else:
            may_delete = True
        yield may_delete


def keep(file: Path, sha256: str) -> None:
    """Give a whole, synced file its name in the store, durably. Call within `nothing_deleted`."""
    sync_folder(_link(file, sha256))


def keep_small(contents: Mapping[str, bytes]) -> None:
    """Store contents under their SHA-256, durably. Call within `nothing_deleted`."""
    folders = set()
    for sha256, data in contents.items():
        with received([data]) as (file, _, _):
            folders.add(_link(file, sha256))
    for folder in folders:
        sync_folder(folder)


def _link(file: Path, sha256: str) -> Path:
    """Link a file into the store, unless the same bytes are there already. Return its folder there."""
    path = blob_path(sha256)
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.link(file, path)
    return path.parent


def send_blob(request: HttpRequest, sha256: str, filename: str) -> FileResponse:
    """Send a blob, or the rest of it, as a download: it must never be rendered as a page of this site."""
    size = blob_path(sha256).stat().st_size
    rest = re.fullmatch(r"bytes=([0-9]{1,18})-", request.headers.get("Range", ""))
    start = int(rest[1]) if rest and request.headers.get("If-Range", f'"{sha256}"') == f'"{sha256}"' else 0
    if start and start >= size:
        raise OutOfRange(f"Range: the file has only {size} bytes")
    file = blob_path(sha256).open("rb")
    file.seek(start)
    response = FileResponse(file, content_type="application/octet-stream", status=206 if start else 200)
    response.block_size = SENT_AT_ONCE
    response["Accept-Ranges"], response["ETag"] = "bytes", f'"{sha256}"'
    if start:
        response["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
    return as_download(response, filename)  # type: ignore[return-value]


def as_download(response: StreamingHttpResponse, filename: str) -> StreamingHttpResponse:
    printable = "".join(char if char.isprintable() else "_" for char in filename)
    response["Content-Disposition"] = content_disposition_header(True, printable) or "attachment"
    return response
