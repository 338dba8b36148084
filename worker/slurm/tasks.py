"""The tasks of one `srun` on one node."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass

from worker.slurm import output
from worker.slurm.channel import in_background

MAX_LINE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Task:
    rank: int
    variables: dict[str, str]
    cards: list[int] | None
    """Its places among the job's cards on its node. None for all."""


@dataclass(frozen=True)
class Part:
    """One node's part of a step."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    tasks: list[Task]
    merges_errors: bool
    whole_lines: bool


class Tasks:
    """Starts the tasks, and reports `("output", rank, stream, bytes)` and `("exit", rank, code)`."""

    def __init__(self, part: Part, report: Callable[..., None]) -> None:
        self._part, self._report = part, report
        self._processes: list[subprocess.Popen[bytes]] = []
        self._terminated = threading.Lock()
        self.threads = [thread for task in part.tasks if (thread := self._start(task))]

    def _start(self, task: Task) -> threading.Thread | None:
        part = self._part
        env = part.env | task.variables
        if task.cards is not None:
            of_the_job = env.get("SLURM_JOB_GPUS", "").split(",")
            env["CUDA_VISIBLE_DEVICES"] = env["SLURM_STEP_GPUS"] = ",".join(
                of_the_job[at] for at in task.cards
            )
        pipe = subprocess.PIPE
        errors = subprocess.STDOUT if part.merges_errors else pipe
        try:
            process = subprocess.Popen(
                part.argv, cwd=part.cwd, env=env, stdin=pipe, stdout=pipe, stderr=errors, process_group=0
            )
        except OSError as error:
            said = f"srun: error: on {env['SLURMD_NODENAME']}: {error.filename}: {error.strerror}\n"
            self._report("output", task.rank, output.ERROR, os.fsencode(said))
            self._report("exit", task.rank, error.errno)
            return None
        self._processes.append(process)
        return in_background(self._watch, task.rank, process)

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        held = {output.OUTPUT: b"", output.ERROR: b""}

        def emit(stream: int, data: bytes) -> None:
            data = held[stream] + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            end = end if self._part.whole_lines and len(data) - end < MAX_LINE_BYTES else len(data)
            held[stream] = data[end:]
            if end:
                self._report("output", rank, stream, data[:end])

        # A shell dies of SIGTERM at once, while the program that it started may still be saving.
        output.copy(process, emit, lambda: process.poll() is not None and not self._terminated.locked())
        code = process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for stream, rest in held.items():
            if rest:
                self._report("output", rank, stream, rest)
        self._report("exit", rank, code)

    def feed(self, data: bytes) -> None:
        """Give every task these bytes on its standard input, or close that if there are none."""
        for process in self._processes:
            with contextlib.suppress(OSError, ValueError):
                assert process.stdin
                output.write(process.stdin.fileno(), data) if data else process.stdin.close()

    def signal(self, number: int) -> None:
        """Signal the tasks. SIGTERM reaches all their processes, and once, though it may come by two ways."""
        if number == signal.SIGTERM and not self._terminated.acquire(blocking=False):
            return
        send = os.killpg if number in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT) else os.kill
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                send(process.pid, number) if process.returncode is None else None


def labelled(rank: int, width: int, data: bytes) -> bytes:
    """Put a task's number before each line, as `srun --label` does."""
    return re.sub(rb"(?m)^(?=.|\n)", b"%*d: " % (width, rank), data)
