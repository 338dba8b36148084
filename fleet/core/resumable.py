"""Receiving a file in as many requests as it takes."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

from django.http import HttpRequest
from ninja import Field, Schema

from fleet.core import blobs
from fleet.core.errors import Refusal, TooLarge
from gpufleet.units import show_bytes

KEEP_PARTIAL_S = 86400


class Whole(Schema):
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="Of the whole file.")
    size: int = Field(ge=0, description="Of the whole file, in bytes.")


class Rest(Whole):
    offset: int = Field(0, ge=0, description="Where in the file the body starts.")


class Received(Schema):
    received_bytes: int


def _partial(sender: str, whole: Whole) -> Path:
    return blobs.stored(f"incoming/{sender}.{whole.sha256}")


def received(sender: str, whole: Whole, has_it: bool) -> Received:
    """Say how much has come from this sender alone, so that knowing a hash never stands for the file."""
    with contextlib.suppress(FileNotFoundError):
        return Received(received_bytes=whole.size if has_it else _partial(sender, whole).stat().st_size)
    return Received(received_bytes=0)


def receive(request: HttpRequest, sender: str, rest: Rest, limit: int) -> Path:
    """Write the rest of a file, check its hash and return its path. What came before a break is kept."""
    if rest.size > limit:
        raise TooLarge(f"size: is over {show_bytes(limit)}; put the data on the hosts and give its path")
    path = _partial(sender, rest)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        have = file.seek(0, os.SEEK_END)
        if rest.offset > have or rest.offset + blobs.body_length(request, limit) != rest.size:
            raise Refusal(f"offset: the server has {have} bytes; send the rest of the file from there")
        file.seek(rest.offset)
        for block in blobs.body_blocks(request, limit):
            file.write(block)
        file.truncate()
        os.fsync(file.fileno())
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != rest.sha256:
            path.unlink()
            raise Refusal(
                "sha256: is not that of the bytes sent; the file may have changed, so send it again"
            )
    return path


def expire() -> None:
    """Delete the partial files that nobody has added to for a day."""
    for path in blobs.stored("incoming").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - KEEP_PARTIAL_S:
                path.unlink()
