"""A rank's connection to its job, from joining to telling the others how it ended."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from gpufleet.ddp_spec import DdpSpec

from ...errors import TrainingError
from ..rank_info import RankInfo
from .coordinator import Coordinator
from .coordinator_client import CoordinatorClient, Finished, Stopped


@dataclass(frozen=True)
class Session:
    rank_info: RankInfo
    client: CoordinatorClient
    coordinator: Coordinator | None

    @property
    def bytes_sent(self) -> int:
        """Return the bytes sent: on rank 0 the coordinator's, as its own requests never leave the process."""
        return self.coordinator.bytes_sent if self.coordinator else self.client.bytes_sent


def describe(error: BaseException) -> str:
    """Describe an error in one line, for the other nodes' logs and for the end of this one's."""
    if isinstance(error, GeneratorExit):
        return "its loop ended before the last batch"
    text = " ".join(str(error).split())[:1000]
    return text if isinstance(error, TrainingError) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def joined(info: RankInfo, spec: DdpSpec, listener: socket.socket | None) -> Iterator[Session]:
    """Join the job, and report how the block ended. Rank 0 runs the coordinator on `listener`."""
    if info.nodes == 1 and spec.min_nodes is None and sys.platform == "linux":
        # Otherwise gloo listens on whatever the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # By default a failed NCCL call ends the process, and ours must live to form the next group.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    with contextlib.ExitStack() as stack:
        coordinator = (
            stack.enter_context(contextlib.closing(Coordinator(listener, info, spec))) if listener else None
        )
        client = stack.enter_context(contextlib.closing(CoordinatorClient(info, spec)))
        try:
            yield Session(info, client, coordinator)
        except Stopped:
            if coordinator:
                coordinator.end("stopped")
            raise
        except Finished:
            raise
        except BaseException as error:
            client.tell("failed", reason=describe(error))
            raise
        if coordinator:
            coordinator.end("finished")
