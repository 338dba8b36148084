"""Runs a user's script as a node: the script is the first rank, and starts copies of itself as the others."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from gpufleet.ddp_spec import DdpSpec

from ..errors import TrainingError
from .net.coordinator import listen
from .net.coordinator_client import STOPPED, Finished, Stopped
from .net.session import Session, joined
from .node import die_with_parent
from .rank_info import RankInfo, claim_device, read_rank_info

_LOCAL_RANK = "GPUFLEET_LOCAL_RANK"


def own_place() -> tuple[RankInfo, torch.device]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise TrainingError("gpufleet.train starts its own ranks. Run the script with python, not torchrun.")
    info = replace(read_rank_info(default_per_node=1), local_rank=int(os.environ.get(_LOCAL_RANK, 0)))
    if info.local_rank:
        die_with_parent()
    return info, claim_device(info)


@contextlib.contextmanager
def as_rank(info: RankInfo, spec: DdpSpec) -> Iterator[Session]:
    """Join the job as this rank. Exit the script where it lacks the trained model, before it saves one."""
    listener = listen(info) if info.rank == 0 else None
    if listener:
        info = replace(info, port=listener.getsockname()[1])
    siblings = [] if info.local_rank else [_start(info, local) for local in range(1, info.per_node)]
    hung: list[int] = []
    has_model = True
    try:
        with joined(info, spec, listener) as session:
            try:
                yield session
            except Finished as ending:
                print(ending, flush=True)
                has_model = False
        hung = session.client.hung_at_end
    except Finished:
        has_model = False
    except Stopped:
        sys.exit(STOPPED)
    for rank, sibling in enumerate(siblings, info.rank + 1):
        if rank in hung:
            sibling.kill()
        # They die with this process, and may have lines of their own to run after the loop.
        elif code := sibling.wait():
            raise TrainingError(f"Another rank on {info.name} exited with code {code}.")
    if not has_model:
        sys.exit(0)


def _start(info: RankInfo, local_rank: int) -> "subprocess.Popen[bytes]":
    # Not a fork: the script has built its model by now, and neither CUDA nor OpenMP survives one.
    own = {_LOCAL_RANK: str(local_rank), "MASTER_PORT": str(info.port), "GPUFLEET_ATTEMPT_KEY": info.key}
    return subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=os.environ | own)
