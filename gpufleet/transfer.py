"""Streaming files to and from the server. After a break, a transfer goes on from where it was."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import httpx2

from gpufleet.connection import ApiError, Unreachable, failure, send
from gpufleet.units import MIB

# Below this size, sending a file again is quicker than asking how much of it the server has.
ASK_FROM_BYTES = 4 * MIB
PATIENCE_S = 60
NO_ROOM = 507
# Before it takes the rest of a file, the server hashes what it has, at least this fast.
HASHED_BYTES_PER_S = 20 * MIB

# Called with the bytes done and the bytes in all.
OnProgress = Callable[[int, int], None]
# Called after a break. It pauses, and says whether to try again.
KeepTrying = Callable[[], bool]


def for_a_minute() -> KeepTrying:
    """Make a retry rule that gives up after a minute of nothing but broken connections."""
    breaks: list[float] = []

    def keep_trying() -> bool:
        now_s = time.monotonic()
        if breaks and now_s > breaks[-1] + PATIENCE_S:
            breaks.clear()
        breaks.append(now_s)
        time.sleep(1)
        return now_s < breaks[0] + PATIENCE_S

    return keep_trying


def upload(
    http: httpx2.Client,
    url: str,
    file: IO[bytes],
    keep_trying: KeepTrying,
    on_progress: OnProgress | None = None,
    sha256: str | None = None,
) -> httpx2.Response:
    """Upload a file, or the rest of it. Give its `sha256`, if known, to spare reading it twice."""
    if sha256 is None:
        file.seek(0)
        digest = hashlib.sha256()
        while block := file.read(MIB):
            digest.update(block)
        sha256 = digest.hexdigest()
    size = file.seek(0, os.SEEK_END)
    whole: dict[str, str | int] = {"sha256": sha256, "size": size}

    def blocks() -> Iterator[bytes]:
        while block := file.read(min(MIB, size - file.tell())):
            yield block
            if on_progress:
                on_progress(file.tell(), size)

    while True:
        try:
            offset = 0
            if size >= ASK_FROM_BYTES:
                offset = send(http, http.build_request("GET", url, params=whole)).json()["received_bytes"]
            file.seek(offset)
            headers = {"Content-Length": str(size - offset), "Content-Type": "application/octet-stream"}
            params = {**whole, "offset": offset}
            timeout = httpx2.Timeout(PATIENCE_S + offset / HASHED_BYTES_PER_S, connect=10)
            put = http.build_request(
                "PUT", url, params=params, content=blocks(), headers=headers, timeout=timeout
            )
            return send(http, put)
        except Unreachable as error:
            if "CERTIFICATE" in str(error) or error.status == NO_ROOM or not keep_trying():
                raise


def download(
    http: httpx2.Client,
    url: str,
    target: Path,
    sha256: str,
    keep_trying: KeepTrying,
    on_progress: OnProgress | None = None,
) -> None:
    """Download to `target`, which appears only once whole. Resume what an earlier call left."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{sha256}.partial")
    while True:
        try:
            with partial.open("ab+") as file:
                _fetch_rest(http, url, file, on_progress)
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                    break
            partial.unlink()
            raise failure(f"{target.name} arrived damaged. Try again.", 500)
        except Unreachable:
            if not keep_trying():
                raise
    partial.replace(target)


def _fetch_rest(http: httpx2.Client, url: str, file: IO[bytes], on_progress: OnProgress | None) -> None:
    have = file.seek(0, os.SEEK_END)
    request = http.build_request("GET", url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = send(http, request, stream=True)
    except ApiError as refusal:
        if refusal.status == 416:
            return
        raise
    try:
        if response.status_code != 206:
            file.truncate(have := 0)
        size = have + int(response.headers.get("Content-Length", 0))
        for block in response.iter_bytes():
            have += file.write(block)
            if on_progress:
                on_progress(have, size)
    except httpx2.TransportError as error:
        raise Unreachable(f"The download broke off ({error}). Try again.") from None
    finally:
        response.close()
