"""A rank's connection to its job, from joining to telling the others how it ended."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from gpufleet.ddp_spec import DdpSpec

from ...errors import TrainingError
from ..rank_info import Place
from .coordinator import Hub
from .coordinator_client import Finished, Link, Stopped


@dataclass(frozen=True)
class Session:
    place: Place
    link: Link
    hub: Hub | None

    @property
    def bytes_sent(self) -> int:
        """Rank 0 sends what the hub sends. Its own requests never leave the process."""
        return self.hub.bytes_sent if self.hub else self.link.bytes_sent


def describe(error: BaseException) -> str:
    """One line, for the other nodes' logs and for the last line of this one's."""
    if isinstance(error, GeneratorExit):
        return "its loop ended before the last batch"
    text = " ".join(str(error).split())[:1000]
    return text if isinstance(error, TrainingError) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def joined(place: Place, spec: DdpSpec, listener: socket.socket | None) -> Iterator[Session]:
    """Rank 0 brings the `listener`, and runs the hub on it."""
    if place.nodes == 1 and spec.min_nodes is None and sys.platform == "linux":
        # Otherwise gloo listens on whatever the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # By default a failed NCCL call ends the process, and ours must live to form the next group.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(contextlib.closing(Hub(listener, place, spec))) if listener else None
        link = stack.enter_context(contextlib.closing(Link(place, spec)))
        try:
            yield Session(place, link, hub)
        except Stopped:
            if hub:
                hub.end("stopped")
            raise
        except Finished:
            raise
        except BaseException as error:
            link.tell("failed", reason=describe(error))
            raise
        if hub:
            hub.end("finished")
