"""The worker's side of a supervisor: starting one, asking it to stop, and cleaning up if it dies."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from gpufleet.states import Reason
from worker.launch.jobfiles import SHORTAGES
from worker.supervisor import processes
from worker.supervisor.cgroups import Cgroup
from worker.supervisor.folder import LaunchFolder, private

STUCK_AFTER_S = 5.0
DAMAGED = "Its folder on the node was damaged or deleted, so how it ended is unknown."

_SERVE = "import sys; sys.path.append(sys.argv[1]); from worker.supervisor.starter import serve; serve()"
_PACKAGES = str(Path(__file__).parents[2])
_starter: socket.socket | None = None
_starter_lock = threading.Lock()


class NotStarted(Exception):
    def __init__(self, reason: Reason, detail: str = "", exit_code: int | None = None) -> None:
        self.ending = {"reason": reason.value, "detail": detail, "exit_code": exit_code}


def lock(folder: LaunchFolder) -> IO[str]:
    """Take the folder's lock. A supervisor holds it for life, so this waits until none is running."""
    file = open(folder.lock, "w", opener=private)  # noqa: SIM115 (the caller's `with` closes it)
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def spawn(folder: LaunchFolder, held: IO[str], secrets: dict[str, str]) -> None:
    """Start a launch's supervisor. Secrets go through a pipe, so that they never touch this host's disk."""
    try:
        theirs, ours = os.pipe()
        with open(ours, "w") as pipe:
            with open(theirs), open(folder.path / "supervisor.err", "w", opener=private) as errors:
                _ask_starter(folder.path, [held.fileno(), errors.fileno(), theirs])
            json.dump(secrets, pipe)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        raise NotStarted(Reason.NODE_FAULT, f"The node could not start a supervisor: {error}.") from None


def _ask_starter(path: Path, descriptors: list[int]) -> None:
    global _starter
    with _starter_lock:
        if _starter:
            try:
                socket.send_fds(_starter, [bytes(path)], descriptors)
                return
            except ConnectionError:
                _starter.close()
        _starter, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            subprocess.run(
                # The last argument only shows in `ps` whose supervisors these are.
                [sys.executable, "-I", "-S", "-c", _SERVE, _PACKAGES, f"{path.parent}/"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=descriptors[1],
                cwd="/",
                env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                start_new_session=True,
            )
        socket.send_fds(_starter, [bytes(path)], descriptors)


def supervisor_of(folder: LaunchFolder) -> processes.Process | None:
    started = folder.read("started")
    return processes.identified(started) if started else None


def ask_to_stop(folder: LaunchFolder, request: dict[str, Any]) -> bool:
    """Tell a folder's supervisor to stop its job. Return False if there is no way to reach it."""
    if folder.read("stop") == request:
        return True
    try:
        folder.write("stop", request, durable=False)
        number = signal.SIGUSR1
    except OSError:
        number = signal.SIGTERM  # The disk is full, or the folder damaged. This stops the job too.
    if supervisor := supervisor_of(folder):
        processes.send([supervisor], number)
    return bool(supervisor) or number == signal.SIGUSR1


def cgroup_of(folder: LaunchFolder) -> Cgroup | None:
    try:
        return Cgroup(**(folder.read("run") or {})["cgroup"])
    except (KeyError, TypeError):
        return None


def end_processes(
    launch_id: str, cgroup: Cgroup | None, on_stuck: Callable[[str], None], grace_s: float = 0
) -> None:
    """End whatever still runs of a launch, with no help from its folder, and wait until it is gone."""

    def left() -> list[processes.Process]:
        return [*processes.marked_with(launch_id), *(cgroup.members() if cgroup else [])]

    kill_at_s = time.monotonic() + grace_s
    if grace_s:
        processes.send(set(left()), signal.SIGTERM)
    while found := left():
        if time.monotonic() >= kill_at_s:
            processes.send(found, signal.SIGKILL)
        if time.monotonic() > kill_at_s + STUCK_AFTER_S:
            on_stuck(f"process {found[0].pid} did not end on SIGKILL")
        time.sleep(0.1)
    on_stuck("")


def clean_up(folder: LaunchFolder, launch_id: str, on_stuck: Callable[[str], None]) -> dict[str, Any]:
    """Kill what is left of a job whose supervisor left no exit status, and return the job's ending."""
    started, final_output = folder.read("started"), ""
    with contextlib.suppress(OSError):
        final_output = "".join((folder.path / "supervisor.err").read_text(errors="replace").splitlines()[-1:])
    end_processes(launch_id, cgroup_of(folder), on_stuck)
    if folder.has("run") and not folder.has("started"):
        return {"reason": Reason.NODE_FAULT.value, "detail": f"Its supervisor did not start. {final_output}"}
    if not started:
        return {"reason": Reason.SUPERVISOR_LOST.value, "detail": DAMAGED}
    if started["boot_id"] != processes.boot_id():
        return {"reason": Reason.NODE_LOST.value, "detail": "The host restarted while it ran."}
    while problem := processes.run_cleanup(folder.read("run") or {}):
        on_stuck(problem)
        time.sleep(1)
    on_stuck("")
    detail = f"Its supervisor was killed, so the job was stopped too. {final_output}"
    return {"reason": Reason.SUPERVISOR_LOST.value, "detail": detail.strip()}
