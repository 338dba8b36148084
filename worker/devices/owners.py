"""Finding the launch, or the user and command, behind each process on a card."""

import contextlib
from collections.abc import Mapping
from itertools import pairwise
from uuid import UUID

import psutil

from gpufleet.wire import CardReading, GpuProcess
from worker.supervisor import processes


def attribute(card: CardReading, supervisors: Mapping[int, UUID]) -> CardReading:
    """Return the reading with each process's owner. `supervisors` maps supervisors' pids to launches."""
    named = [_name(process, supervisors) for process in card.processes]
    attributed = card.attributed and all(process.pid is not None for process in named)
    return card.model_copy(update={"processes": named, "attributed": attributed})


def _name(process: GpuProcess, supervisors: Mapping[int, UUID]) -> GpuProcess:
    ancestor = processes.look_up(process.pid) if process.pid else None
    if ancestor is None:
        # A pid of another namespace. It is dropped, so that nothing can ever signal it.
        return GpuProcess(pid=None, vram_mb=process.vram_mb)
    while ancestor and ancestor.pid not in supervisors:
        ancestor = processes.look_up(ancestor.parent)
    user = command = ""
    with contextlib.suppress(psutil.Error):
        found = psutil.Process(process.pid)
        user, command = found.username(), _short_command(found.cmdline()) or found.name()
    launch = supervisors[ancestor.pid] if ancestor else None
    if launch is None and supervisors and process.pid:
        # A container's processes are children of its engine.
        launch = {str(one): one for one in supervisors.values()}.get(processes.mark_of(process.pid))
    return process.model_copy(update={"user": user, "command": command, "launch": launch})


def _short_command(argv: list[str]) -> str:
    """Return the program and its script or module, without arguments, which may hold secrets."""
    words = " ".join(argv).split()
    kept = words[:1]
    for before, word in pairwise(words):
        if before == "-m" or (word.endswith((".py", ".sh")) and "=" not in word):
            kept.append(word)
            break
    return " ".join(word.rpartition("/")[2] for word in kept)
