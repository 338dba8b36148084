"""Sending an area's files by manifest: the server says which contents it lacks, and only those travel."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar
from uuid import UUID

from gpufleet import transfer, wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.errors import UserError
from gpufleet.units import MIB
from worker.client import Server
from worker.launch import jobfiles
from worker.launch.file_listing import Entry, Tally

T = TypeVar("T")
TRIES = 5
# Content this small goes with the first manifest, as asking would cost more.
TINY_BYTES = 256
HASHED_AT_ONCE_BYTES = 256 * MIB
_REFUSED = (413, 422)
_Batch = list[tuple[Entry, wire.File]]


class GaveUp(UserError):
    """The rest of an area can't be sent."""


@dataclass(frozen=True)
class FileSender:
    server: Server
    launch: UUID
    folder: Path
    """Nothing outside it is read."""
    uid: int | None
    pause: Callable[[float, int], bool]
    """Sleeps for the seconds, after the count of failures, and says whether to give up."""
    waits_for_room: bool = True

    def persistently(self, call: Callable[[], T]) -> T:
        """Repeat a call through any outage, and a few times after other errors. A refusal is final."""
        failures = tries = 0
        while not self.pause(0, 0):
            try:
                return call()
            except (Unreachable, ApiError) as error:
                lacks_room = error.status == transfer.NO_ROOM
                waits = (
                    self.waits_for_room if lacks_room else isinstance(error, Unreachable) and error.is_outage
                )
                failures, tries = failures + (not waits), tries + 1
                if error.status in _REFUSED:
                    raise
                if failures == TRIES or self.pause(1 + failures + lacks_room, tries):
                    raise GaveUp(str(error)) from None
        raise GaveUp("the server no longer wants it")

    def send(self, area: str, entries: Iterable[Entry], total_bytes: int, unsent: Tally) -> int:
        """Send the files, and return how many arrived. The others are added to `unsent`."""
        sent, why_not = 0, ""
        for group in wire.in_batches(entries, lambda entry: entry.size, HASHED_AT_ONCE_BYTES):
            outcomes: dict[str, str] = {}
            try:
                if not why_not:
                    self._send_group(area, group, total_bytes, outcomes)
            except (GaveUp, ApiError) as error:
                why_not = str(error)
            total_bytes = 0
            for entry in group:
                if problem := outcomes.get(entry.name, why_not):
                    unsent.add(entry.name, problem, entry.size)
                sent += not problem
        return sent

    def _send_group(self, area: str, group: list[Entry], total_bytes: int, outcomes: dict[str, str]) -> None:
        """Record in `outcomes` each file's problem, or "" once it has arrived."""
        batch, tiny = _Batch(), dict[str, bytes]()
        for entry in group:
            with _noting(entry, outcomes):
                data = self._read(entry) if entry.size <= wire.SMALL_FILE_BYTES else None
                sha256 = self._hash(entry) if data is None else hashlib.sha256(data).hexdigest()
                batch.append((entry, _described(entry, sha256)))
                tiny |= {sha256: data} if data is not None and len(data) <= TINY_BYTES else {}
        missing = self._offer(area, batch, tiny, outcomes, total_bytes)
        small = [pair for pair in missing if pair[0].size <= wire.SMALL_FILE_BYTES]
        for some in wire.in_batches(small, lambda pair: pair[0].size, wire.BATCH_BYTES):
            contents: dict[str, bytes] = {}
            for entry, file in some:
                with _noting(entry, outcomes):
                    contents[file.sha256] = self._read(entry)
            self._offer(area, some, contents, outcomes)
        for entry, file in (pair for pair in missing if pair[0].size > wire.SMALL_FILE_BYTES):
            with _noting(entry, outcomes):
                self.persistently(partial(self._upload, area, entry, file.sha256))
            self._offer(area, [(entry, file)], {}, outcomes)
        outcomes |= {
            entry.name: "it changed while it was sent" for entry in group if entry.name not in outcomes
        }

    def _offer(
        self,
        area: str,
        batch: _Batch,
        contents: dict[str, bytes],
        outcomes: dict[str, str],
        total_bytes: int = 0,
    ) -> _Batch:
        """Register the files whose contents the server has or gets now. Return the others."""
        if not (batch := [pair for pair in batch if pair[0].name not in outcomes]):
            return []
        files = [file for _, file in batch]
        manifest = wire.Manifest(files=files, contents=list(contents.values()), bytes_to_come=total_bytes)
        missing = set(self.persistently(lambda: self.server.offer(self.launch, area, manifest)))
        outcomes |= {entry.name: "" for entry, file in batch if file.sha256 not in missing}
        return [pair for pair in batch if pair[1].sha256 in missing]

    @contextlib.contextmanager
    def _unchanged(self, entry: Entry) -> Iterator[BinaryIO]:
        """Open a file. Raise `OSError` afterwards if it is no longer as it was listed."""
        with jobfiles.open_own(entry.source, self.folder, self.uid) as file:
            try:
                yield file
            finally:
                if jobfiles.version_of(os.fstat(file.fileno())) != jobfiles.version_of(entry.info):
                    raise OSError(0, "it changed while it was sent")

    def _read(self, entry: Entry) -> bytes:
        if not entry.source:
            return entry.link.encode()
        with self._unchanged(entry) as file:
            return file.read(entry.size)

    def _hash(self, entry: Entry) -> str:
        digest = hashlib.sha256()
        with self._unchanged(entry) as file:
            while (block := file.read(min(MIB, entry.size - file.tell()))) and not self.pause(0, 0):
                digest.update(block)
        return digest.hexdigest()

    def _upload(self, area: str, entry: Entry, sha256: str) -> None:
        with self._unchanged(entry) as file:
            self.server.deliver(self.launch, area, entry.name, file, sha256)


@contextlib.contextmanager
def _noting(entry: Entry, outcomes: dict[str, str]) -> Iterator[None]:
    """Record a failure that concerns this one file."""
    try:
        yield
    except ApiError as refusal:
        outcomes[entry.name] = str(refusal)
    except OSError as error:
        if error.errno in jobfiles.SHORTAGES:
            raise
        outcomes[entry.name] = str(error.strerror)


def _described(entry: Entry, sha256: str) -> wire.File:
    return wire.File(
        path=entry.name,
        sha256=sha256,
        size=entry.size,
        executable=bool(entry.source and entry.info.st_mode & 0o100),
        modified_ns=min(max(0, entry.info.st_mtime_ns), 2**63 - 1),
        link=entry.link,
        real_path=entry.real_path,
    )
