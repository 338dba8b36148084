"""A user's script as a node: it is the node's first rank, and starts copies of itself as the others."""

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
from .net.coordinator_client import Finished, Stopped
from .net.session import Session, joined
from .node import STOPPED, die_with_parent
from .rank_info import Place, claim_device, read_place

_LOCAL_RANK = "GPUFLEET_LOCAL_RANK"


def own_place() -> tuple[Place, torch.device]:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise TrainingError("gpufleet.train starts its own ranks. Run the script with python, not torchrun.")
    place = replace(read_place(default_per_node=1), local_rank=int(os.environ.get(_LOCAL_RANK, 0)))
    if place.local_rank:
        die_with_parent()
    return place, claim_device(place)


@contextlib.contextmanager
def as_rank(place: Place, spec: DdpSpec) -> Iterator[Session]:
    """A stop, or arriving after the end, exits the script: it must not save a half-trained model."""
    listener = listen(place) if place.rank == 0 else None
    if listener:
        place = replace(place, port=listener.getsockname()[1])
    siblings = [] if place.local_rank else [_start(place, local) for local in range(1, place.per_node)]
    try:
        with joined(place, spec, listener) as session:
            yield session
    except Finished:
        sys.exit(0)
    except Stopped:
        sys.exit(STOPPED)
    for sibling in siblings:
        # They die with this process, and may have lines of their own to run after the loop.
        if code := sibling.wait():
            raise TrainingError(f"Another rank on {place.name} exited with code {code}.")


def _start(place: Place, local_rank: int) -> "subprocess.Popen[bytes]":
    # Not a fork: the script has built its model by now, and neither CUDA nor OpenMP survives one.
    own = {_LOCAL_RANK: str(local_rank), "MASTER_PORT": str(place.port), "GPUFLEET_ATTEMPT_KEY": place.key}
    return subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=os.environ | own)
