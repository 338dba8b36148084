"""The process that holds a base model on a host, and trains the jobs that connect to it.

python -m trainer.adapters.serving CONFIG SOCKET [--expect JOBS] [--vram-mb MIB] [--ram-mb MIB]

Each job is a small process of its own (`client`), which sends the path of its config, prints the lines that
it is sent, and exits with the status that it is given. So every job keeps its own log, limits and ending.
"""

import argparse
import contextlib
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from gpufleet.trainer_config import TrainerConfig

from ..errors import format_error
from ..runtime import prepare
from .client import short_address
from .job_handles import STOPPED, JobHandle

# Adapters that were placed together start together, unless one of them is this late.
GATHER_S = 10.0


class RemoteHandle(JobHandle):
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")
        super().__init__(
            TrainerConfig.model_validate_json(Path(json.loads(self._lines.readline())).read_bytes())
        )
        self._lock = threading.Lock()
        self._is_taken = False
        self.has_left = threading.Event()

    def listen(self) -> None:
        """Stop the job when its client sends any line, or disconnects."""
        with contextlib.suppress(OSError):
            for _ in self._lines:
                self.ask_to_stop()
        self.is_gone = True
        self.ask_to_stop()
        self._lines.close()
        self._connection.close()

    def ask_to_stop(self) -> None:
        with self._lock:
            self.stop.set()
            if not self._is_taken:  # The base may take minutes yet to load.
                self.leave(STOPPED)

    def take(self) -> bool:
        with self._lock:
            self._is_taken = super().take()
            return self._is_taken

    def put_back(self) -> None:
        with self._lock:
            self._is_taken = False
        if self.stop.is_set():
            self.ask_to_stop()

    def say(self, text: str) -> None:
        self._send(text)

    def leave(self, exit_code: int) -> None:
        self._send(exit_code)
        self.has_left.set()

    def _send(self, message: str | int) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")


class JobListener:
    """Accepts job connections, starting before torch is imported."""

    def __init__(self, path: Path, greeting: str) -> None:
        self.incoming: queue.Queue[JobHandle | None] = queue.Queue()
        self.greeting, self.arrived = greeting, 0
        self._handles: list[RemoteHandle] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(short_address(path))
        self._listener.listen(256)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        handle = RemoteHandle(connection)
        handle.say(self.greeting)
        self._handles.append(handle)
        self.incoming.put(handle)
        self.arrived += 1
        handle.listen()
        self._handles.remove(handle)

    def close(self) -> NoReturn:
        """Stop every job, wait for their checkpoints, and exit the process."""
        handles = list(self._handles)
        for handle in handles:
            handle.ask_to_stop()
        for handle in handles:
            handle.has_left.wait()
        os._exit(STOPPED)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("config", type=Path)
    parser.add_argument("socket", type=Path)
    parser.add_argument("--expect", type=int, default=1)
    parser.add_argument("--vram-mb", type=int)
    parser.add_argument("--ram-mb", type=int)
    arguments = parser.parse_args()
    settings = TrainerConfig.model_validate_json(arguments.config.read_bytes()).settings
    listener = JobListener(arguments.socket, f"Loading {settings.base_model}")
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=listener.close).start())
    gathered_s = time.monotonic() + GATHER_S

    with prepare():
        from .base import load_outline
        from .latecomers import tokenised_meanwhile
        from .screening import passes_screening
        from .starting import Resources, engine_for

    admitted: list[JobHandle] = []
    with contextlib.ExitStack() as stack:
        try:
            outline = load_outline(settings)
            while not (admitted and listener.incoming.empty()):
                handle = listener.incoming.get()
                admitted += [handle] if handle and passes_screening(handle, outline) else []
            given = Resources(arguments.vram_mb, arguments.ram_mb)
            engine = stack.enter_context(engine_for(settings, outline, given, admitted))
        except Exception as error:
            print(cause := format_error(error), file=sys.stderr)
            while handle := admitted.pop() if admitted else listener.incoming.get():
                handle.say(cause)
                handle.leave(1)
            return
        listener.greeting = f"Joining a process that has {settings.base_model} loaded"
        while listener.arrived < arguments.expect and time.monotonic() < gathered_s:
            time.sleep(0.02)
        # Those that have arrived by now start together.
        while not listener.incoming.empty():
            admitted += filter(None, [listener.incoming.get()])
        for handle in admitted:
            engine.admit(handle)
        engine.run(tokenised_meanwhile(listener.incoming, outline, lambda: bool(engine.adapters)))
