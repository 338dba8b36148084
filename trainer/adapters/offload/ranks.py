"""The processes that share a sharded base: starting a node's, joining them, and sending them messages."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from gpufleet.adapter_spec import AdapterSpec

from ...errors import TrainingError
from ...parallel.net.collective_errors import cause_of, local_remedy
from ...parallel.rank_info import RankInfo, claim_device

JOIN_TIMEOUT = timedelta(minutes=10)
# For a part of a pass. Between passes, ranks wait for as long as rank 0 takes to download, tokenise or save.
_PASS_TIMEOUT = timedelta(minutes=30)
_IDLE_TIMEOUT = timedelta(days=365)


class Ranks:
    def __init__(self, info: RankInfo, settings: AdapterSpec, store_file: str, limit_mb: int | None) -> None:
        """Join the others. A node's first rank starts that node's other ranks."""
        self.rank, self.count, self._info = info.rank, info.nodes * info.per_node, info
        self.on_this_node = info.per_node
        given = json.dumps([settings.model_dump(mode="json"), info.per_node, store_file, limit_mb])
        self._children = [
            subprocess.Popen([sys.executable, "-P", "-m", f"{__package__}.follower", str(local), given])
            for local in range(1, info.per_node if info.local_rank == 0 else 0)
        ]
        self._is_ending = False
        self._store: Store | None = None
        for child in self._children:
            threading.Thread(target=self._watch, args=[child], daemon=True).start()
        self.device = claim_device(info)
        if info.nodes == 1:
            # Otherwise gloo listens on whatever the host's name resolves to.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        try:
            self._store = (
                FileStore(store_file, self.count)
                if info.nodes == 1
                else TCPStore(info.address, info.port, self.count, self.rank == 0, JOIN_TIMEOUT)
            )
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, None, _PASS_TIMEOUT, self.count, self.rank, self._store)
            self._control = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        except RuntimeError as error:
            raise TrainingError(
                f"The {self.count} ranks of a sharded base could not join. Let the nodes reach each other on "
                f"all ports. ({cause_of(error)})"
            ) from None

    def send(self, message: Any) -> None:
        """From rank 0, send a JSON value to the others. torch's own call would send a pickle."""
        payload = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        dist.broadcast(torch.tensor([len(payload)]), 0, self._control)
        dist.broadcast(payload, 0, self._control)

    def receive(self) -> Any:
        dist.broadcast(length := torch.tensor([0]), 0, self._control)
        dist.broadcast(payload := torch.empty(int(length), dtype=torch.uint8), 0, self._control)
        return json.loads(payload.numpy().tobytes())

    def least(self, value: float) -> float:
        """Wait for all ranks, and return the least of their values."""
        dist.all_reduce(
            values := torch.tensor([value], dtype=torch.float64), dist.ReduceOp.MIN, self._control
        )
        return float(values)

    def report(self, cause: str) -> None:
        """Leave this rank's cause of failure for rank 0, which sees only a broken connection."""
        assert self._store
        with contextlib.suppress(RuntimeError):
            self._store.compare_set("failure", "", f"Rank {self.rank} on {self._info.name} failed: {cause}")

    def explain(self, error: Exception) -> TrainingError:
        """Return the first cause of a failed pass, on whichever rank that was."""
        if reported := self._reported():
            return TrainingError(reported)
        cause = cause_of(error)
        return TrainingError(f"{local_remedy(cause) or 'A pass over the sharded base failed.'} ({cause})")

    def _reported(self) -> str:
        with contextlib.suppress(RuntimeError):
            if self._store and self._store.check(["failure"]):
                return self._store.get("failure").decode()
        return ""

    def leave(self, exit_code: int | None = None) -> None:
        """Leave the group, which NCCL's ranks do together. Rank 0 first sends the job's exit code."""
        self._is_ending = True
        if self.rank == 0:
            self.send(exit_code)
        dist.destroy_process_group()

    def end(self) -> None:
        """Wait for this node's other ranks, which have been told to end or have lost rank 0."""
        self._is_ending = True
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(10)
            child.kill()

    def _watch(self, child: subprocess.Popen[bytes]) -> None:
        """End this process if a child fails. NCCL and the join would wait for it for many minutes."""
        code = child.wait()
        # Over gloo, the pass fails first, and says more.
        threading.Event().wait(5)
        if code and not self._is_ending:
            rank = replace(self._info, local_rank=self._children.index(child) + 1).rank
            hint = " The host may have run out of memory." * (code == -9)
            cause = self._reported() or f"Rank {rank} on {self._info.name} ended with code {code}.{hint}"
            print(f"TrainingError: {cause}", flush=True)
            os._exit(1)
