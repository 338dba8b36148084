"""The processes that checks run in, and how they answer: with a line of JSON for each check."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from ..errors import TrainingError
from .report import Failed, Skipped

# As a job, the selftest must not take that job's peers, metrics file and checkpoints for its own runs'.
_OF_A_JOB = ("GPUFLEET_", "NNODES", "NODE_RANK", "MASTER_", "PET_")


class NoAnswer(Exception):
    """A child ended, or ran out of time. The message finishes a sentence that names the child."""


class Children:
    def __init__(self, folder: Path) -> None:
        self._folder, self._is_closed = folder, False
        self._running: set[subprocess.Popen[str]] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._running:
                _kill(process)

    def answers(self, module: str, arguments: list[str], deadline_s: float) -> Iterator[dict[str, Any]]:
        """Yield what a module of this package answers. Raise NoAnswer when it has no more."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        with self._start(module, arguments, folder) as process:
            assert process.stdout
            timer = threading.Timer(deadline_s - time.monotonic(), _kill, [process])
            timer.start()
            try:
                yield from map(json.loads, process.stdout)
                code = process.wait()
            finally:
                timer.cancel()
                with self._lock:
                    self._running.remove(process)
                    _kill(process)
        if self._is_closed:
            raise SystemExit
        if time.monotonic() >= deadline_s:
            raise NoAnswer("gave no answer in the time that was left, and was ended.")
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        last_lines = (folder / "log").read_text(errors="replace").strip().splitlines()[-3:]
        raise NoAnswer(f"{how}. {' '.join(last_lines)[-600:]}".strip())

    def _start(self, module: str, arguments: list[str], folder: Path) -> subprocess.Popen[str]:
        env = {
            name: value
            for name, value in os.environ.items()
            if name == "GPUFLEET_SIMULATED" or not name.startswith(_OF_A_JOB)
        }
        # The children must import this very code, also from a checkout that is not installed.
        paths = [str(Path(__file__).parents[2]), *filter(None, [env.get("PYTHONPATH")])]
        env |= {"PYTHONPATH": os.pathsep.join(paths), "XDG_CACHE_HOME": str(folder), "HF_HUB_OFFLINE": "1"}
        with self._lock, (folder / "log").open("w") as log:
            if self._is_closed:
                raise SystemExit
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,
            )
            self._running.add(process)
        return process


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def take_stdout() -> TextIO:
    """In a child, return the stream for answers. What libraries print goes to the log from now on."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return answers


def outcome(check: Callable[[], str | dict[str, Any]]) -> dict[str, Any]:
    """Run a check, which returns what it saw or raises, and return the answer for the parent."""
    try:
        seen = check()
    except Skipped as reason:
        return {"result": "skipped", "detail": str(reason)}
    except (Failed, TrainingError) as fault:
        return {"result": "failed", "detail": str(fault)}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
        return {"result": "failed", "detail": f"{type(error).__name__} at {where}: {error!s:.600}"}
    return {"result": "passed", **({"detail": seen} if isinstance(seen, str) else seen)}
