"""Starting a process as part of a job: as its account, and in its cgroup, folder and environment."""

import ctypes
import fcntl
import os
import signal
import subprocess
import termios
from collections.abc import Sequence
from typing import Any

from worker.supervisor.cgroups import Cgroup

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Have orphans come to this process and not to init, so that no way of forking leaves its tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def spawn(
    run: dict[str, Any], argv: list[str], env: dict[str, str], stdio: Sequence[int], is_main: bool = False
) -> subprocess.Popen[bytes]:
    """Start `argv` in a session of its own, with `env` over the job's variables."""

    def enter() -> None:
        if run.get("cgroup"):
            Cgroup(**run["cgroup"]).join()
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if account := run["account"]:
            os.setgroups(account["groups"])
            os.setgid(account["gid"])
            os.setuid(account["uid"])
        if is_main:  # With no supervisor there is no lease, so the job must not run on.
            die_with_parent()

    return subprocess.Popen(
        argv,
        cwd=run["cwd"],
        env=run["env"] | env,
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        start_new_session=True,
        preexec_fn=enter,
    )


def exit_status(code: int) -> int:
    """Turn a return code into a shell's exit status, which counts signals from 128."""
    return code if code >= 0 else 128 - code


def wake_on_signals() -> int:
    """Return a pipe that becomes readable whenever a handled signal arrives."""
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    return wake
