"""Copying a process's output and errors, and opening the files that they go to."""

import contextlib
import os
import select
import subprocess
from collections.abc import Callable
from pathlib import Path

from gpufleet.errors import UserError

OUTPUT, ERROR = 1, 2
_READ_BYTES = 1024**2


def copy(
    process: subprocess.Popen[bytes], emit: Callable[[int, bytes], None], is_over: Callable[[], bool]
) -> None:
    """Pass on what a process prints, until its pipes close, or it `is_over` and they have been emptied.

    Output never comes after an error that was printed later, so a log line stays ahead of its progress bar.
    """
    pipes = {ERROR: process.stderr, OUTPUT: process.stdout}
    open_ = {stream: pipe.fileno() for stream, pipe in pipes.items() if pipe}
    for pipe in open_.values():
        os.set_blocking(pipe, False)
    was_over = False
    while open_ and not was_over:
        was_over = is_over()
        select.select(list(open_.values()), [], [], 0 if was_over else 0.1)
        chunks = {}
        for stream, pipe in open_.items():
            with contextlib.suppress(BlockingIOError):
                chunks[stream] = os.read(pipe, _READ_BYTES)
        for stream, data in sorted(chunks.items()):
            emit(stream, data) if data else open_.pop(stream)


def open_file(path: Path, append: bool) -> int:
    """Open a file for output, making its folder. Writes append, as several streams may share it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * (not append), 0o666)
    except OSError as error:
        raise UserError(f"{path} can't be written on this node: {error.strerror}") from None


def write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
