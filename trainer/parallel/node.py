"""A node's main process: it starts one rank for each card, and ends as they do."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from gpufleet.ddp_spec import DdpSpec
from gpufleet.errors import UserError

from ..errors import TrainingError
from .engine import Engine, Interrupted
from .hooks import Hooks
from .job import Job
from .net.coordinator import listen
from .net.coordinator_client import INTERRUPT, STOPPED, Finished, Stopped
from .net.session import describe, joined
from .rank_info import RankInfo, claim_device, read_rank_info, visible_cards
from .serialization import standalone

Build = Callable[[dict[str, Any]], Mapping[str, Any]]
Save = Callable[[torch.nn.Module, Path], None]

# Once one rank has ended, the rest are ending too. Rank 0 may have a checkpoint to write first.
_LINGER_S = 10
_LEAD_LINGER_S = 600
_PR_SET_PDEATHSIG = 1


def save_state_dict(model: torch.nn.Module, folder: Path) -> None:
    state = {name: standalone(value) for name, value in model.state_dict().items() if torch.is_tensor(value)}
    partial = folder / ".model.partial"
    partial.write_bytes(safetensors.torch.save(state))
    partial.replace(folder / "model.safetensors")


def run_node(
    build: Build,
    spec: DdpSpec,
    save: Save = save_state_dict,
    out: Path | None = None,
    hooks: Hooks | None = None,
) -> int:
    """Train this node's part of a job. Return the exit code, 0 or STOPPED, or raise TrainingError.

    Each rank calls `build(spec.params)` with its card as the current one. Rank 0 ends by calling
    `save(model, folder)`. The ranks are forked, so call this before torch has computed anything.
    """
    info = read_rank_info(default_per_node=len(visible_cards()))
    listener = listen(info) if info.node == 0 else None
    if listener:
        info = replace(info, port=listener.getsockname()[1])
    out = out or Path(os.environ.get("GPUFLEET_OUTPUT_DIR") or "output")
    context = multiprocessing.get_context("fork")
    errors: SimpleQueue[str] = context.SimpleQueue()

    def rank_main(local_rank: int) -> None:
        die_with_parent()
        if listener and local_rank:
            listener.close()
        own = replace(info, local_rank=local_rank)
        exit_code_for = partial(_exit_code_for, errors=errors)
        try:
            _train(build, spec, own, listener, save, out.absolute(), hooks, exit_code_for)
        except Exception as ending:
            sys.exit(exit_code_for(ending))

    ranks = [context.Process(target=rank_main, args=(local,)) for local in range(info.per_node)]
    for rank in ranks:
        rank.start()
    if listener:
        listener.close()
    return _supervise(ranks, info, errors)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _train(
    build: Build,
    spec: DdpSpec,
    info: RankInfo,
    listener: socket.socket | None,
    save: Save,
    out: Path,
    hooks: Hooks | None,
    exit_code_for: Callable[[Exception], int],
) -> None:
    # Joining comes first, so that heartbeats show a rank to be alive while it loads a large model.
    with joined(info, spec, listener if info.rank == 0 else None) as session:
        session.client.exit_code_for = exit_code_for
        device = claim_device(info)
        random.seed(spec.seed)
        np.random.seed(spec.seed)
        torch.manual_seed(spec.seed)
        job = Job.from_built(build(dict(spec.params)))
        job.model.train()
        engine = Engine(job, spec, session, device, hooks)
        _run(engine, job)
        if info.rank == 0:
            out.mkdir(parents=True, exist_ok=True)
            save(job.model, out)


def _run(engine: Engine, job: Job) -> None:
    """Run the engine's loop. If rank 0 hangs in a batch, a signal takes it out of there."""
    assert job.loss is not None
    signal.signal(INTERRUPT, lambda *_: engine.interrupt())
    with contextlib.closing(engine.batches()) as batches, contextlib.suppress(StopIteration):
        batch = next(batches)
        while True:
            try:
                engine.step(job.loss(job.model, batch))
            except Interrupted as interruption:
                batch = batches.throw(interruption)
            except StopIteration as error:
                raise RuntimeError("The loss function raised StopIteration") from error
            else:
                batch = next(batches)


def _exit_code_for(ending: Exception, errors: "SimpleQueue[str]") -> int:
    if isinstance(ending, Finished):
        print(str(ending) or "Training had ended before this node could join.", flush=True)
        return 0
    if isinstance(ending, Stopped):
        return STOPPED
    if isinstance(ending, TrainingError | UserError):
        errors.put(" ".join(str(ending).split())[:2000])
    else:
        traceback.print_exception(ending)
        errors.put(describe(ending))
    return 1


def _supervise(ranks: list[Any], info: RankInfo, errors: "SimpleQueue[str]") -> int:
    def forward(*_: object) -> None:
        for rank in ranks:
            rank.terminate()

    before = signal.signal(signal.SIGTERM, forward)
    try:
        codes = _wait_for(ranks, info)
    finally:
        signal.signal(signal.SIGTERM, before)
    for local_rank, code in codes.items():
        if code < 0 and code != -signal.SIGTERM:
            hint = " The host may have run out of memory." if code == -signal.SIGKILL else ""
            rank = replace(info, local_rank=local_rank).rank
            raise TrainingError(
                f"Rank {rank} on {info.name} was killed by {signal.Signals(-code).name}.{hint}"
            )
    if {STOPPED, -signal.SIGTERM} & set(codes.values()):
        return STOPPED
    if not errors.empty():
        raise TrainingError(errors.get())
    if failed := [code for code in codes.values() if code]:
        raise TrainingError(f"A rank on {info.name} exited with code {failed[0]}.")
    return 0


def _wait_for(ranks: list[BaseProcess], info: RankInfo) -> dict[int, int]:
    """Return the exit codes of the ranks that ended by themselves. Kill any that hangs after the others."""
    # A data loader that a rank has forked holds its sentinel open, so the wait must also time out.
    while all(rank.exitcode is None for rank in ranks):
        wait([rank.sentinel for rank in ranks], timeout=1)
    began_s, codes = time.monotonic(), {}
    for local_rank, rank in enumerate(ranks):
        linger_s = _LEAD_LINGER_S if info.node == local_rank == 0 else _LINGER_S
        rank.join(max(0, began_s + linger_s - time.monotonic()))
        if rank.exitcode is None:
            rank.kill()
            rank.join()
        else:
            codes[local_rank] = rank.exitcode
    return codes
