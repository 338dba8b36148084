"""The worker's systemd unit."""

import os
import pwd
import sys
from pathlib import Path

from gpufleet.errors import UserError
from worker.host.containment import WORKER_LEAF

EXIT_REFUSED = 78
UNIT_NAME = "gpufleet-worker.service"


def unit_text(home: Path) -> str:
    command = " ".join(map(_quoted, [sys.executable, "-P", "-m", "gpufleet", "worker", "--home", str(home)]))
    return f"""[Unit]
Description=gpufleet worker
Wants=network-online.target
After=network-online.target

[Service]
User={pwd.getpwuid(os.geteuid()).pw_name}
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
# With these the worker may give each job a cgroup (systemd 254 or later).
Delegate=yes
DelegateSubgroup={WORKER_LEAF}

[Install]
WantedBy=multi-user.target
"""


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
