"""Forks a supervisor for each launch, which takes a fraction of the time that starting Python would.

Its standard input is a socket to the worker, and it ends with the worker. Its supervisors run on.
"""

import gc
import json
import os
import signal
import socket
import traceback
from pathlib import Path
from typing import NoReturn

from worker.supervisor.folder import LaunchFolder
from worker.supervisor.main import Supervisor


def serve() -> None:
    # So that nothing here is in the worker's process tree.
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    requests = socket.socket(fileno=0)
    while True:
        path, descriptors, _, _ = socket.recv_fds(requests, 4096, 3)
        if not path:
            return
        if os.fork() == 0:
            _become_supervisor(LaunchFolder(Path(os.fsdecode(path))), *descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)


def _become_supervisor(folder: LaunchFolder, errors: int, secrets_pipe: int) -> NoReturn:
    """Supervise a launch, then exit. The folder's lock, which was inherited, is held until then."""
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for source, target in ((secrets_pipe, 0), (errors, 1), (errors, 2)):
            os.dup2(source, target)
        with open(secrets_pipe, "rb") as pipe:
            secrets = json.load(pipe)
        run = folder.read("run")
        if run and not folder.has("started"):
            folder.write_exit(Supervisor(folder, run, secrets).supervise())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
