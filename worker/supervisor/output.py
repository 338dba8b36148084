"""Writing a job's output to its log, within a cap and through a full disk."""

import os
from pathlib import Path

from worker.supervisor.folder import private

MAX_TAIL_BYTES = 4 * 1024**2
RECENT_BYTES = 16 * 1024


class Log:
    """A job's log. Bytes go to disk up to the cap; the newest of the rest are held, and added at the end."""

    def __init__(self, path: Path, cap_bytes: int) -> None:
        self._file = private(str(path), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._tail_bytes = min(MAX_TAIL_BYTES, cap_bytes // 2)
        self._room = cap_bytes - self._tail_bytes
        self._held = bytearray()
        self.size = 0
        self.cut_at: int | None = None
        self.dropped = 0
        self.recent = b""

    def add(self, data: bytes) -> None:
        self.recent = (self.recent + data)[-RECENT_BYTES:]
        self._held += data
        self.flush()
        excess = len(self._held) - self._tail_bytes
        if excess > 0:
            del self._held[:excess]
            self._drop(excess)

    def flush(self) -> None:
        try:
            while self._held and self.size < self._room:
                written = os.write(self._file, self._held[: self._room - self.size])
                del self._held[:written]
                self.size += written
        except OSError:
            return  # The disk is full; what is held is tried again.

    def finish(self) -> bool:
        """Write all that is held. Return False while the disk has no room for it."""
        self._room = self.size + len(self._held)
        self.flush()
        return not self._held

    def close(self) -> None:
        if self._held:
            self._drop(len(self._held))
        try:
            os.fsync(self._file)
        except OSError:
            return

    def _drop(self, count: int) -> None:
        self.dropped += count
        if self.cut_at is None:
            self.cut_at = self.size
