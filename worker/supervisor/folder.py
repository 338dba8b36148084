"""A launch's folder: all that the worker and the supervisor know of it, and how they talk.

nonce.json     proves to the server that this folder, and no other, runs the launch
order.json     what the server asked for, less its secrets
run.json       what the supervisor is to start
started.json   written before the job starts, so that it never starts twice
status.json    memory use and notices while it runs
stop.json      the worker's request to stop
limit.json     its time limit, if that has been edited
exit.json      written once every process is gone
baseline.json  the files that it started with, which are sent only if they change
shipped.json   the checkpoints that need not be sent while it runs
metrics.json   where the stream of metrics goes on after the job wrote its file anew
collected.json how far its log and event files have been read for metrics
examples.json  which version of a fine-tune's rendered examples the server was sent
delivered.json the server has its files, but for those that are to be kept here
rivals.json    the losses of the other jobs of its sweep, for early stopping
*.socket       where the worker asks for a session, and reaches the job's terminal
log            standard output and error
setup/         the same again, for the supervisor that builds its environment
work/          the job's own: code, data, inputs, output, checkpoint, metrics.jsonl
"""

import contextlib
import json
import os
import time
from functools import cached_property
from pathlib import Path
from typing import Any

_SPARE_BYTES = 16384
_DAMAGE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_NEEDED: dict[str, dict[str, Any]] = {
    "nonce": {"nonce": str},
    "started": {"boot_id": str, "pid": int, "start_ticks": int, "at_s": int | float},
    "status": {"notices": dict, "stuck": str},
    "stop": {"reason": str, "detail": str},
    "limit": {"seconds": int | float},
    "shipped": {"saves": dict},
    "metrics": {"base": int},
}


def now_s() -> float:
    """Read a clock that runs on while the host sleeps, and that nobody can set."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LaunchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "log"
        self.lock = path / "supervisor.lock"
        self.peer_losses = path / "rivals.json"
        self.work = path / "work"
        self.socket = self.work / "data" / "socket"
        self.code = self.work / "code"
        self.data = self.work / "data"
        self.examples = self.work / "data" / "examples.json"
        self.requeue = self.work / "data" / ".cache" / "requeue"
        """A batch script's `scontrol requeue` makes this file."""
        self.project = self.work / "data" / "project"
        self.inputs = self.work / "inputs"
        self.output = self.work / "output"
        self.checkpoint = self.work / "checkpoint"
        self.metrics = self.work / "metrics.jsonl"

    @cached_property
    def setup(self) -> "LaunchFolder":
        return LaunchFolder(self.path / "setup")

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.path}/{name}.json")

    def read(self, name: str) -> dict[str, Any] | None:
        """Return a record, or None if it is missing or damaged."""
        try:
            with open(f"{self.path}/{name}.json", "rb", buffering=0, opener=_at_once) as file:
                data = json.loads(file.read() or b"")
        except (ValueError, RecursionError, *_DAMAGE):
            return None
        needed = _NEEDED.get(name, {}).items()
        is_whole = isinstance(data, dict) and all(isinstance(data.get(key), kind) for key, kind in needed)
        return data if is_whole else None

    def write(self, name: str, data: dict[str, Any], durable: bool = True) -> None:
        partial = f"{self.path}/{name}.partial"
        with open(partial, "wb", opener=private) as file:
            file.write(json.dumps(data).encode())
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, f"{self.path}/{name}.json")
        if durable:
            folder = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def publish(self, name: str, data: dict[str, Any]) -> None:
        """Write a record that the job's own account may read."""
        partial = self.path / f"{name}.partial"
        partial.write_text(json.dumps(data))
        partial.chmod(0o644)
        partial.replace(partial.with_suffix(".json"))

    def time_limit_s(self, at_start: float | None) -> float | None:
        """Return the job's time limit as it is now, or None if it has none."""
        edited = self.read("limit")
        return (edited["seconds"] or None) if edited else at_start

    def set_aside_space(self) -> None:
        """Reserve a few blocks, so that a job's last output and `write_exit` fit on a full disk."""
        (self.path / "spare").write_bytes(os.urandom(2 * _SPARE_BYTES))

    def free_space_for_log(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self.path / "spare", _SPARE_BYTES)

    def write_exit(self, ending: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            (self.path / "spare").unlink()
        while True:
            try:
                return self.write("exit", ending)
            except _DAMAGE:
                raise
            except OSError:
                time.sleep(1)


def _at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def record_contact(path: Path, at_s: float) -> None:
    """Renew every lease on this host, by a write in place, which works on a full disk."""
    descriptor = private(str(path), os.O_WRONLY | os.O_CREAT)
    try:
        os.pwrite(descriptor, f"{at_s:020.3f}".encode(), 0)
    finally:
        os.close(descriptor)


def last_contact_s(path: Path) -> float:
    try:
        return float(path.read_bytes())
    except (OSError, ValueError):
        return float("-inf")
