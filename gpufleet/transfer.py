"""Streaming files to and from the server."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import httpx2

from gpufleet.connection import Unreachable, send
from gpufleet.units import MIB

# Called with the bytes done and the bytes in all.
OnProgress = Callable[[int, int], None]


def upload(
    http: httpx2.Client, method: str, url: str, file: IO[bytes], on_progress: OnProgress | None = None
) -> httpx2.Response:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)

    def blocks() -> Iterator[bytes]:
        while block := file.read(min(MIB, size - file.tell())):
            yield block
            if on_progress:
                on_progress(file.tell(), size)

    headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
    return send(http, http.build_request(method, url, content=blocks(), headers=headers))


def download(http: httpx2.Client, url: str, target: Path, on_progress: OnProgress | None = None) -> None:
    """`target` appears only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:100]}.partial")
    response = send(http, http.build_request("GET", url), stream=True)
    try:
        with partial.open("wb") as file:
            for block in response.iter_bytes(MIB):
                file.write(block)
                if on_progress:
                    on_progress(file.tell(), int(response.headers.get("Content-Length", 0)))
        partial.replace(target)
    except httpx2.TransportError as error:
        raise Unreachable(f"The download broke off ({error}). Try again.") from None
    finally:
        response.close()
        partial.unlink(missing_ok=True)
