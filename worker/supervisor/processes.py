"""Finding, measuring and signalling processes through /proc."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

LAUNCH_VARIABLE = "GPUFLEET_LAUNCH_ID"
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    start_ticks: int
    cpu_s: float
    dead: bool


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def look_up(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The name before it may hold spaces and brackets.
            fields = file.read().rpartition(b")")[2].split()
        cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
        # A process whose first thread has ended shows as a zombie while the others run on.
        dead = fields[0] in b"ZX" and int(fields[17]) <= 1
        return Process(pid, int(fields[1]), int(fields[3]), int(fields[19]), cpu_s, dead)
    except (OSError, IndexError):
        return None


def everything() -> list[Process]:
    found = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in found if process]


def descendants(root: int) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in everything():
        children.setdefault(process.parent, []).append(process)
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process.pid, [])
    return [process for process in found if not process.dead]


def run_cleanup(run: dict[str, Any]) -> str:
    """Remove a job's container, if it has one. Return what went wrong, or ""."""
    if not run.get("cleanup"):
        return ""
    account, quiet = run["account"], subprocess.DEVNULL
    run_as = (
        {"user": account["uid"], "group": account["gid"], "extra_groups": account["groups"]}
        if account
        else {}
    )
    argv, env = run["cleanup"]["argv"], run["cleanup"]["env"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        subprocess.run(argv, env=env, cwd="/", stdout=quiet, stderr=quiet, timeout=60, check=True, **run_as)
        return ""
    return "its container could not be removed"


def mark_of(pid: int) -> str:
    """Return the launch's id from a process's environment, or "" if it has none that we may read."""
    prefix = f"{LAUNCH_VARIABLE}=".encode()
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(prefix):
                return entry.removeprefix(prefix).decode(errors="replace")
    return ""


def marked_with(launch_id: str) -> list[Process]:
    """List the processes that carry a launch's id in their environment."""
    return [process for process in everything() if mark_of(process.pid) == launch_id]


def identity(pid: int) -> dict[str, Any]:
    """Return what tells a process from a later one with the same pid."""
    process = look_up(pid)
    return {"boot_id": boot_id(), "pid": pid, "start_ticks": process and process.start_ticks}


def identified(known: dict[str, Any]) -> Process | None:
    process = look_up(known["pid"])
    same = process and process.start_ticks == known["start_ticks"] and known["boot_id"] == boot_id()
    return process if same else None


def send(processes: Iterable[Process], number: signal.Signals) -> None:
    for process in processes:
        current = look_up(process.pid)
        if current and current.start_ticks == process.start_ticks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)


def memory_mb(processes: list[Process]) -> int:
    """Sum the memory that can't be dropped. Pages shared between the processes count once."""
    resident_kb = {
        process.pid: _kb(process.pid, "status", b"RssAnon:", b"RssShmem:") for process in processes
    }
    if len(processes) == 1:
        return sum(resident_kb.values()) // 1024
    shares_kb = (
        _kb(pid, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") or kb for pid, kb in resident_kb.items()
    )
    return sum(shares_kb) // 1024


def _kb(pid: int, name: str, *keys: bytes) -> int:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(keys))
    except OSError:
        return 0


def confine(processes: list[Process], cores: list[int]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                os.sched_setaffinity(int(thread), cores)


def counter(path: Path, key: str) -> int:
    """Read one value from a file of `key value` lines, or 0 if it isn't there."""
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            if line.startswith(key + " "):
                return int(line.split()[1])
    return 0
