"""One generation of ranks, and the backend that sums their tensors through the parameter server."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from gpufleet.ddp_spec import DdpSpec

from ..compression import CODECS, EXACT
from .activity import Exchanging
from .coordinator_client import CoordinatorClient, View
from .frames import Frame

T = TypeVar("T")
_Task = tuple[Callable[[], Any], Future[Any], "torch.cuda.Event | None"]


class Group:
    """Exchanges tensors on a thread of its own, in the order that they were submitted.

    That lets training overlap with them. It also lets a rank abandon an exchange that a frozen
    peer will never finish: the thread is left behind, with the buffers that it may still write to.
    """

    def __init__(
        self, client: CoordinatorClient, view: View, rank: int, device: torch.device, spec: DdpSpec
    ) -> None:
        self.client, self.view, self.rank, self.device, self.spec = client, view, rank, device, spec
        self.members = view.members
        self.index = view.members.index(rank)
        self.bytes_sent = 0
        self._exchanging = view.activity.exchanging = Exchanging()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name="group", daemon=True)
        self.thread.start()

    def request(self, kind: str, payload: Tensor | None = None, **fields: Any) -> Frame:
        return self.client.request(self.view, kind, payload, **fields)

    def gather(self, value: object) -> list[Any]:
        """Return every member's JSON value, in rank order."""
        values: list[Any] = self.request("gather", value=value).fields["values"]
        return values

    def sum(self, payload: Tensor, codec: str, length: int) -> Tensor:
        """Sum every member's vector, perhaps overwriting `payload`. Call this only in a submitted task."""
        return self.sum_on_server(payload, codec, length)

    def sum_on_server(self, payload: Tensor, codec: str, length: int) -> Tensor:
        reply = self.request("sum", payload, codec=codec, length=length)
        return CODECS[codec].decode(reply.payload.to(self.device), length)

    def sum_exactly(self, vector: Tensor) -> Tensor:
        return self.sum(EXACT.encode(vector), "none", len(vector))

    def put(self, key: str, payload: Tensor) -> None:
        """Leave a payload with the coordinator, for one rank to `take`."""
        self.request("set", payload, key=key)

    def take(self, key: str, waits: bool = True) -> Tensor | None:
        """Return the payload that was `put` under `key`, or None if there is none and `waits` is false."""
        reply = self.request("get", key=key, now=not waits, takes=True)
        return reply.payload if reply.fields["found"] else None

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        inputs_ready = None
        if self.device.type == "cuda":
            inputs_ready = torch.cuda.current_stream(self.device).record_event()
        self._tasks.put((task, future, inputs_ready))
        return future

    def run(self, task: Callable[[], T]) -> T:
        return self.view.wait(self.submit(task))

    def abandon(self) -> None:
        self._tasks.put(None)

    @property
    def is_working(self) -> bool:
        return self.thread.is_alive()

    def _disconnect(self) -> None:
        """Release the backend. This runs last on the group's thread."""

    def _work(self) -> None:
        stream = None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # On the default stream, a transfer would hold up the backward pass that it should overlap.
            stream = torch.cuda.Stream(self.device)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            while task := self._tasks.get():
                if inputs_ready := task[2]:
                    # Until its own kernels have run, this rank is computing, and not waiting for a peer.
                    inputs_ready.synchronize()
                with self._exchanging.running():
                    self._perform(*task, stream)
        self._disconnect()

    def _perform(
        self,
        task: Callable[[], T],
        future: Future[T],
        inputs_ready: "torch.cuda.Event | None",
        stream: "torch.cuda.Stream | None",
    ) -> None:
        try:
            self.view.check()
            if stream and inputs_ready:
                stream.wait_event(inputs_ready)
            result = task()
            if stream:
                stream.synchronize()
                # An aborted NCCL call ends without an error, and with its output half written.
                self.view.check()
            future.set_result(result)
        except Exception as error:
            future.set_exception(error)
