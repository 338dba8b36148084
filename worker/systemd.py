"""The worker's systemd unit."""

import os
import pwd
import sys
from pathlib import Path

from gpufleet.errors import UserError
from worker.host.containment import JOBS_SUFFIX

EXIT_REFUSED = 78
UNIT_NAME = "gpufleet-worker.service"


def unit_text(home: Path) -> str:
    command = " ".join(map(_quoted, [sys.executable, "-P", "-m", "gpufleet", "worker", "--home", str(home)]))
    uid = os.geteuid()
    # One slice for each account, as the account gets the right to move processes within it.
    slice_name = f"system-gpufleet{uid or ''}.slice"
    return f"""[Unit]
Description=gpufleet worker
Wants=network-online.target
After=network-online.target docker.service

[Service]
User={pwd.getpwuid(uid).pw_name}
ExecStart={command}
Restart=always
RestartSec=2
# The server has refused this worker; restarting won't help.
RestartPreventExitStatus={EXIT_REFUSED}
# Jobs outlive a restart of the worker, and one job's running out of memory leaves the others alone.
KillMode=process
OOMPolicy=continue
# Jobs inherit these. Data loaders pass each batch as a descriptor, and InfiniBand locks its buffers.
LimitNOFILE=65536:524288
LimitMEMLOCK=infinity
# Under cgroup v1, jobs get their groups inside this unit's.
Delegate=yes
# Under v2, systemd can't restart a unit whose group is divided. So jobs get theirs in a second unit,
# which is started here unless it runs. Set limits for the worker and all jobs together on the slice.
Slice={slice_name}
{_jobs_unit_lines(slice_name, uid)}

[Install]
WantedBy=multi-user.target
"""


def _jobs_unit_lines(slice_name: str, uid: int) -> str:
    """Return the lines that start the jobs' unit. Being root's, they call only system programs."""
    unit = f"%N{JOBS_SUFFIX}.service"
    start = (
        f"systemd-run --quiet --collect --unit={unit} --slice={slice_name} --service-type=exec "
        '--description="gpufleet jobs" -p Delegate=yes -p KillMode=process -p OOMPolicy=continue '
        "sleep infinity"
    )
    lines = [f"systemctl --quiet is-active {unit} || {start}"]
    if uid:
        files = f"cgroup.procs {unit} {unit}/cgroup.procs {unit}/cgroup.subtree_control"
        lines += [f"cd /sys/fs/cgroup/system.slice/{slice_name} && chown {uid} {files}"]
    return "\n".join(f"ExecStartPre=-+/bin/sh -c '{line}'" for line in lines)


def write_unit(home: Path, target: str) -> None:
    if target == "-":
        print(unit_text(home), end="")
        return
    path = Path(target, UNIT_NAME) if Path(target).is_dir() else Path(target)
    try:
        path.write_text(unit_text(home))
    except OSError as error:
        raise UserError(
            f"Can't write {path} ({error.strerror}). Write it elsewhere, and move it as root."
        ) from None
    print(f"Wrote {path}. Start it with: sudo systemctl enable --now {path.resolve()}")


def _quoted(word: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"), ("$", "$$")):
        word = word.replace(plain, escaped)
    return f'"{word}"'
