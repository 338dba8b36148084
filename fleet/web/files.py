"""Streaming request bodies into the file store, and files out of it."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from django.core.files.storage import default_storage
from django.http import FileResponse, HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header

from fleet.web.errors import LengthRequired, TooLarge
from gpufleet.errors import InvalidInput
from gpufleet.units import MIB, show_bytes

BINARY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def stored(name: str) -> Path:
    return Path(default_storage.path(name))


def blob_path(sha256: str) -> Path:
    return stored(f"blobs/{sha256[:2]}/{sha256}")


def body_length(request: HttpRequest, limit: int) -> int:
    if not request.headers.get("Content-Length"):
        raise LengthRequired(
            "Content-Length: is required, so that a cut-off upload can be told from a whole one"
        )
    length = int(request.headers["Content-Length"])
    if length > limit:
        raise TooLarge(f"body: is over {show_bytes(limit)}; put the data on the hosts and give its path")
    return length


def body_blocks(request: HttpRequest, limit: int) -> Iterator[bytes]:
    left = body_length(request, limit)
    while left:
        if not (block := request.read(min(MIB, left))):
            raise InvalidInput(("body", "ended before its Content-Length; send it again"))
        left -= len(block)
        yield block


def store_blob(blocks: Iterable[bytes]) -> tuple[str, int]:
    """Keep the bytes under their SHA-256. Returns that and their number, once they are safely on disk."""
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
        target = blob_path(digest.hexdigest())
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(name, target)
    finally:
        Path(name).unlink(missing_ok=True)
    return digest.hexdigest(), size


def send_blob(sha256: str, filename: str) -> FileResponse:
    """Always a download: a job's file must never be rendered as a page of this site."""
    response = FileResponse(blob_path(sha256).open("rb"), content_type="application/octet-stream")
    response.block_size = MIB
    return as_download(response, filename)  # type: ignore[return-value]


def as_download(response: StreamingHttpResponse, filename: str) -> StreamingHttpResponse:
    printable = "".join(char if char.isprintable() else "_" for char in filename)
    response["Content-Disposition"] = content_disposition_header(True, printable) or "attachment"
    return response
