"""Sending stored files as one zip, made as it goes."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from django.http import StreamingHttpResponse

from fleet.core.blobs import SENT_AT_ONCE, as_download, blob_path


def send(blobs: dict[str, str], filename: str, modes: dict[str, int] | None = None) -> StreamingHttpResponse:
    """Stream a zip of stored files. `blobs` gives each path's SHA-256, and `modes` any unusual mode."""
    return as_download(
        StreamingHttpResponse(_blocks(blobs, modes or {}), content_type="application/zip"), filename
    )


def _blocks(blobs: dict[str, str], modes: dict[str, int]) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for path, sha256 in blobs.items():
            # Some programs unpack a backslash as a folder's end.
            entry = zipfile.ZipInfo.from_file(blob_path(sha256), path.replace("\\", "_"))
            entry.external_attr = modes.get(path, 0o644) << 16
            with blob_path(sha256).open("rb") as source, archive.open(entry, "w") as target:
                while block := source.read(SENT_AT_ONCE):
                    target.write(block)
                    yield pipe.take()
    yield pipe.take()


class _Pipe(io.RawIOBase):
    """Collects what zipfile writes. It can't seek, which makes zipfile stream."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._blocks.append(data)
        return len(data)

    def take(self) -> bytes:
        data, self._blocks = b"".join(self._blocks), []
        return data
