"""The backend that sums over torch.distributed: NCCL on cards, gloo on CPUs."""

import contextlib
import math
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from ...errors import TrainingError
from ..compression import CODECS
from . import collective_errors
from .coordinator_client import Regroup
from .group import Group

# The coordinator notices lost peers. This is only for a pair of nodes that lose each other
# and still reach the coordinator, and it must outlast the wait for the slowest rank's step.
_OPERATION_TIMEOUT = timedelta(minutes=30)


class _CoordinatorStore(Store):
    """torch's rendezvous over the coordinator, so it needs no port of its own and is closed to strangers."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._request = group.request

    def set(self, key: str, value: str | bytes) -> None:
        raw = value.encode() if isinstance(value, str) else value
        self._request("set", torch.tensor(list(raw), dtype=torch.uint8, device="cpu"), key=key)

    def get(self, key: str) -> bytes:
        return self._request("get", key=key, now=False).payload.numpy().tobytes()

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        # NCCL's watchdog polls this from its own thread, also after the group has ended.
        with contextlib.suppress(Regroup):
            return all(self._request("get", key=key, now=True).fields["found"] for key in keys)
        return False


class CollectiveGroup(Group):
    """A group with its own torch process group, so the default one stays free for the user's code."""

    _backend: Any = None

    def sum(self, payload: Tensor, codec: str, length: int) -> Tensor:
        if codec == "none":
            return self._all_reduce(payload.view(torch.float32))
        if codec == "bf16":
            return self._sum_in_shards(payload.view(torch.bfloat16))
        total = torch.zeros(length, device=self.device)
        for part in self._all_gather(payload):
            CODECS[codec].add(total, part)
        return total

    def _all_reduce(self, vector: Tensor) -> Tensor:
        with self._connected() as backend:
            backend.allreduce([vector]).wait()
        self.bytes_sent += 2 * vector.nbytes * (len(self.members) - 1) // len(self.members)
        return vector

    def _sum_in_shards(self, vector: Tensor) -> Tensor:
        """Sum a bf16 vector with one rounding. An all-reduce sends as much, and rounds at every addition."""
        size = len(self.members)
        shard = math.ceil(len(vector) / size)
        sent = torch.nn.functional.pad(vector, (0, shard * size - len(vector))).view(torch.uint8)
        received = torch.empty_like(sent)
        with self._connected() as backend:
            backend.alltoall_base(received, sent, [], [], dist.AllToAllOptions()).wait()
        self.bytes_sent += sent.nbytes * (size - 1) // size
        mine = received.view(torch.bfloat16).view(size, shard).sum(0, dtype=torch.float32)
        shards = self._all_gather(CODECS["bf16"].encode(mine))
        return torch.cat(shards).view(torch.bfloat16)[: len(vector)].float()

    def _all_gather(self, payload: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(payload) for _ in self.members]
        with self._connected() as backend:
            backend.allgather([parts], [payload]).wait()
        self.bytes_sent += payload.nbytes * (len(self.members) - 1)
        return parts

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            if self._backend is None:
                self._connect()
            yield self._backend
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = collective_errors.cause_of(error)
            if remedy := collective_errors.local_remedy(cause):
                raise TrainingError(f"{remedy} ({cause})") from error
            self._report_broken(cause)
            raise Regroup from error

    def _connect(self) -> None:
        self._store = _CoordinatorStore(self)
        where = (self._store, self.index, len(self.members))
        # All ranks have just met at the coordinator, so one that takes longer than this is behind a firewall.
        alarm = threading.Timer(2 * self.spec.liveness, self._report_broken, ["connecting timed out"])
        alarm.daemon = True
        alarm.start()
        try:
            if self.device.type == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = _OPERATION_TIMEOUT
                self._backend = dist.ProcessGroupNCCL(*where, options)
            else:
                self._backend = dist.ProcessGroupGloo(*where, _OPERATION_TIMEOUT)
            # NCCL connects at its first use.
            self._backend.allreduce([torch.zeros(1, device=self.device)]).wait()
        finally:
            alarm.cancel()

    def _report_broken(self, reason: str) -> None:
        self.client.tell("broken", generation=self.view.generation, reason=reason)

    def abandon(self) -> None:
        if self.device.type == "cuda" and self._backend is not None:
            # A kernel that waits for a lost peer holds the card until it is aborted.
            self._backend.abort()
        super().abandon()

    def _disconnect(self) -> None:
        # Closing our sockets frees any peer that is still waiting for us in this generation.
        self._backend = None
