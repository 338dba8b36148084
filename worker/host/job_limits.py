"""The host's settings that jobs inherit or depend on, and checks of them for `gpufleet doctor`."""

import contextlib
import os
import pwd
import re
import resource
import shutil
import subprocess
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gpufleet.checks import Check
from gpufleet.files import write_private
from gpufleet.units import MIB, show_bytes, show_size
from worker.host import containment

ENOUGH_FILES = 16_384
ENOUGH_SHARED_MB = 1024
_FILE = "limits.json"
_FROM_THE_UNIT = (
    "Run the worker from its systemd unit, and write an older unit again: "
    "gpufleet worker --write-unit /etc/systemd/system"
)


class Inherited(BaseModel):
    """What a worker's jobs get from it. A shell's limits say nothing about those of a unit."""

    enforcement: str
    open_files: int
    locked_bytes: int

    @classmethod
    def of_this_process(cls, cgroups: containment.Parents | None) -> "Inherited":
        return cls(
            enforcement=containment.describe(cgroups),
            # The worker raises its soft limit to this one.
            open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            locked_bytes=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        )


def record(home: Path, cgroups: containment.Parents | None) -> None:
    """Note this worker's limits in its home. A full disk is no reason not to start."""
    with contextlib.suppress(OSError):
        write_private(home / _FILE, Inherited.of_this_process(cgroups).model_dump_json())


def check_inherited(home: Path, root: Path = Path("/")) -> list[Check]:
    """Check the limits of the worker in `home` at its last start, or else those of this shell."""
    try:
        limits, whose = (
            Inherited.model_validate_json((home / _FILE).read_bytes()),
            "at the worker's last start",
        )
    except (OSError, ValidationError):
        limits, whose = Inherited.of_this_process(containment.find_parents(root)), "from this shell"
    is_locked_freely = limits.locked_bytes == resource.RLIM_INFINITY
    has_infiniband = any((root / "sys/class/infiniband").glob("*"))
    locked = "unlimited" if is_locked_freely else show_bytes(limits.locked_bytes)
    findings = [
        (
            "limits",
            f"RAM and CPUs are enforced by {limits.enforcement}",
            limits.enforcement != "watching",
            "",
        ),
        (
            "open files",
            f"{limits.open_files:,}",
            limits.open_files >= ENOUGH_FILES,
            "Data loaders may run out of them. ",
        ),
        (
            "locked memory",
            locked,
            is_locked_freely or not has_infiniband,
            "NCCL needs more over InfiniBand. ",
        ),
    ]
    return [
        Check(name, "ok" if is_ok else "warn", f"{found}, {whose}", "" if is_ok else why + _FROM_THE_UNIT)
        for name, found, is_ok, why in findings
    ]


def check_shared_memory(accounts: list[str], root: Path = Path("/")) -> Check:
    """Check that data loaders and NCCL have room in /dev/shm, and that a logout won't empty it."""
    if at_risk := _losing_ipc_at_logout(accounts or [pwd.getpwuid(os.geteuid()).pw_name], root):
        names = " ".join(at_risk)
        found = f"systemd deletes the shared memory of jobs when their account logs out: {names}."
        return Check("shared memory", "warn", found, f"sudo loginctl enable-linger {names}")
    folder = root / "dev/shm"
    size_mb = shutil.disk_usage(folder).total // MIB if folder.is_dir() else 0
    found = f"{show_size(size_mb)} in /dev/shm"
    if size_mb < ENOUGH_SHARED_MB:
        return Check("shared memory", "warn", found, "Enlarge it: in a container, with --shm-size=16g.")
    return Check("shared memory", "ok", found)


def _losing_ipc_at_logout(accounts: list[str], root: Path) -> list[str]:
    """List the accounts that logind's RemoveIPC hits: all but system accounts and those that linger."""
    if not (root / "run/systemd/system").is_dir():
        return []
    try:
        asked = ["loginctl", "show-session", "--property=RemoveIPC", "--value"]
        if subprocess.run(asked, capture_output=True, text=True, timeout=10).stdout.strip() != "yes":
            return []
    except (OSError, subprocess.TimeoutExpired):
        return []
    last_system_uid = 999
    with contextlib.suppress(OSError):
        if given := re.search(r"^SYS_UID_MAX\s+(\d+)", (root / "etc/login.defs").read_text(), re.MULTILINE):
            last_system_uid = int(given[1])
    return [
        name
        for name in accounts
        if pwd.getpwnam(name).pw_uid > last_system_uid
        and not (root / "var/lib/systemd/linger" / name).exists()
    ]
