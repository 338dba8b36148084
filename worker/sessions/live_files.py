"""Listing and reading the files of a running job: those that would be its artifacts if it ended now."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from gpufleet import schemas
from gpufleet.tunnel.messages import Request
from gpufleet.tunnel.stream import CHUNK_BYTES, Stream, TunnelError
from worker.launch import jobfiles
from worker.launch.file_listing import Entry
from worker.launch.runner import Launch

# For how long a listing serves its later pages, and the reading of its files.
LISTING_LIFE_S = 60
_listings: WeakKeyDictionary[Launch, dict[bool, tuple[float, dict[str, Entry]]]] = WeakKeyDictionary()
# A slow disk or an enormous folder holds up these alone.
_disk = ThreadPoolExecutor(4, "live files")


def _listing(launch: Launch, checkpoint: bool, fresh: bool) -> dict[str, Entry]:
    known = _listings.setdefault(launch, {})
    if fresh or checkpoint not in known or time.monotonic() > known[checkpoint][0] + LISTING_LIFE_S:
        found = (entry for entry in launch.uploader().entries_so_far(checkpoint) if entry.source)
        known[checkpoint] = time.monotonic(), dict(sorted((entry.name, entry) for entry in found))
    return known[checkpoint][1]


def _page(launch: Launch, request: Request) -> bytes:
    start = request.offset or 0
    end = start + request.limit
    found = [
        one for name, one in _listing(launch, request.checkpoint, not start).items() if request.path in name
    ]
    items = [
        schemas.LiveFile(path=one.name, size_bytes=one.size, modified_at=_when(one.info.st_mtime))
        for one in found[start:end]
    ]
    page = schemas.Page[schemas.LiveFile](items=items, next=str(end) if end < len(found) else None)
    return page.model_dump_json().encode()


def _when(unix_s: float) -> datetime:
    return datetime.fromtimestamp(min(max(unix_s, 0), time.time()), UTC)


async def list_files(launch: Launch, request: Request, stream: Stream) -> None:
    page = await asyncio.get_running_loop().run_in_executor(_disk, _page, launch, request)
    await stream.tell(ready=True, size=len(page))
    await stream.write(page)


def _find(launch: Launch, request: Request) -> Entry | None:
    known = _listing(launch, request.checkpoint, fresh=False).get(request.path)
    return known or _listing(launch, request.checkpoint, fresh=True).get(request.path)


async def read_file(launch: Launch, request: Request, stream: Stream) -> None:
    """Send a file from `offset` up to the length that it has now."""
    loop = asyncio.get_running_loop()
    entry = await loop.run_in_executor(_disk, _find, launch, request)
    if not (file := entry and jobfiles.open_inside(entry.source, launch.folder.work, launch.job_uid)):
        raise TunnelError("The job has no such file now. `gpufleet files` lists them.", 404)
    with file:
        at, end = request.offset or 0, os.fstat(file.fileno()).st_size
        await stream.tell(ready=True, size=max(0, end - at))
        while at < end and (
            data := await loop.run_in_executor(_disk, os.pread, file.fileno(), min(CHUNK_BYTES, end - at), at)
        ):
            await stream.write(data)
            at += len(data)
