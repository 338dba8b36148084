"""Starting the commands and terminals that people open in a running job.

The worker connects to a socket in the launch's folder, and the supervisor forks a process for the session.
So a session has the job's secrets, counts towards its limits and ends with it, and a terminal outlives the
worker.

Each message is a packet: JSON, or a channel's number and its data, as in `gpufleet.tunnel.messages`.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import traceback
from typing import Any, NoReturn

from worker.supervisor import spawning, terminal
from worker.supervisor.folder import LaunchFolder
from worker.supervisor.packets import PACKET_BYTES, SESSIONS, TERMINAL, listen, tell


def listen_for_sessions(folder: LaunchFolder) -> socket.socket | None:
    """Open the socket. A job runs on without one, as on a full disk."""
    with contextlib.suppress(OSError):
        return listen(folder, SESSIONS)
    return None


def accept(
    listener: socket.socket, folder: LaunchFolder, run: dict[str, Any], secrets: dict[str, str]
) -> None:
    with contextlib.suppress(OSError), listener.accept()[0] as worker:
        if os.fork() == 0:
            _become_session(worker, folder, run, secrets)


def _become_session(
    worker: socket.socket, folder: LaunchFolder, run: dict[str, Any], secrets: dict[str, str]
) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        spawning.die_with_parent()
        # Above all the folder's lock, which tells the worker that the supervisor lives.
        os.closerange(3, worker.fileno())
        os.closerange(worker.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        packet, pipes, _, _ = socket.recv_fds(worker, PACKET_BYTES, 3)
        if packet:
            _serve(worker, json.loads(packet), pipes, folder, run, secrets)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(
    worker: socket.socket,
    request: dict[str, Any],
    pipes: list[int],
    folder: LaunchFolder,
    run: dict[str, Any],
    secrets: dict[str, str],
) -> None:
    master, stdio = (None, pipes) if pipes else terminal.open_terminal(request)
    for descriptor in stdio if run["account"] else ():  # Or it could not open /dev/stdout.
        os.fchown(descriptor, run["account"]["uid"], -1)
    ends_the_job = request.get("stays") and run.get("terminal")
    try:
        process = spawning.spawn(run, request["argv"], secrets | request["env"], stdio)
    except (OSError, subprocess.SubprocessError) as error:
        said = f"Could not start {request['argv'][0]!r:.200} in the job: {error}."
        ending = {"reason": "setup_failed", "detail": said, "exit_code": 127}
        tell(worker, error=said)
    else:
        if master is None:
            return _watch(worker, process, pipes)
        listener = listen(folder, TERMINAL) if request["stays"] else None
        status = terminal.Terminal(master, process, listener, request["is_shell"]).serve(worker, request)
        ending = _ending(request["is_shell"], status)
    if ends_the_job and not folder.has("stop"):
        folder.write("stop", ending, durable=False)
    return None


def _watch(worker: socket.socket, process: subprocess.Popen[bytes], pipes: list[int]) -> None:
    """Report a command's exit status, or hang up on it if its client leaves first."""

    def hang_up() -> None:
        with contextlib.suppress(OSError):
            worker.recv(1)
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGHUP)

    for pipe in pipes:
        os.close(pipe)
    threading.Thread(target=hang_up, daemon=True).start()
    tell(worker, ready=True)
    tell(worker, exit=spawning.exit_status(process.wait()))


def _ending(is_shell: bool, status: int) -> dict[str, Any]:
    """Return the request that ends a job whose terminal has closed."""
    # A shell's status is only that of the last command typed.
    if status and not is_shell:
        return {"reason": "exit_code", "detail": f"Its command exited with {status}.", "exit_code": status}
    return {"reason": "released", "detail": "Its terminal was closed."}
