"""A rank's client of the coordinator. Every wait on a peer goes through it, so any can be interrupted."""

import contextlib
import itertools
import socket
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from gpufleet.ddp_spec import DdpSpec
from gpufleet.units import show_duration

from ...errors import TrainingError
from ..rank_info import RankInfo
from .channel import Channel, WrongKey
from .frames import BadFrame, Frame, no_bytes
from .threads import join_all

T = TypeVar("T")

_RETRY_S = 0.05


class Regroup(Exception):
    """The group being waited on has ended. `CoordinatorClient.next_view` gives the next one."""


class Finished(Exception):
    """Training is complete."""


class Stopped(Exception):
    """The job was asked to stop, and has."""


class PeerFailure(TrainingError):
    """Training can't go on here, through no fault of this rank's own state."""


@dataclass(frozen=True)
class View:
    generation: int
    members: list[int]
    over: Future[None] = field(default_factory=Future)

    def check(self) -> None:
        if self.over.done():
            raise Regroup

    def wait(self, future: Future[T]) -> T:
        either: list[Future[Any]] = [future, self.over]
        wait(either, return_when=FIRST_COMPLETED)
        if not future.done():
            raise Regroup
        return future.result()


class CoordinatorClient:
    def __init__(self, info: RankInfo, spec: DdpSpec) -> None:
        self._spec = spec
        self._coordinator = f"coordinator, node {info.name_of(0)}"
        self._channel = self._connect(info)
        self._ids = itertools.count()
        self._replies: dict[int, Future[Frame]] = {}
        self._changed = threading.Condition()
        self._view = View(0, [])
        self._ending: Exception | None = None
        self.stopping = False
        self._reader = threading.Thread(target=self._read_all, name="link", daemon=True)
        self._reader.start()

    @property
    def bytes_sent(self) -> int:
        return self._channel.bytes_sent

    def tell(self, kind: str, **fields: Any) -> None:
        self._channel.send(Frame(kind, fields))

    def request(self, view: View, kind: str, payload: Tensor | None = None, **fields: Any) -> Frame:
        view.check()
        number = next(self._ids)
        future = self._replies[number] = Future()
        fields |= {"id": number, "generation": view.generation}
        self._channel.send(Frame(kind, fields, no_bytes() if payload is None else payload))
        try:
            reply = view.wait(future)
        finally:
            del self._replies[number]
        if "refused" in reply.fields:
            raise TrainingError(f"The parameter server refused a request: {reply.fields['refused']}.")
        return reply

    def next_view(self, after: int) -> View:
        """Wait for a group newer than generation `after`. If the job ends first, raise its outcome."""
        with self._changed:
            self._changed.wait_for(lambda: self._ending or self._view.generation > after)
            if self._ending:
                raise self._ending
            return self._view

    def close(self) -> None:
        self._channel.finish()
        join_all([self._reader])

    def _connect(self, info: RankInfo) -> Channel:
        # The coordinator was listening before any replacement was made, so one need not wait for it.
        patience_s = self._spec.liveness if info.is_replacement else self._spec.join_timeout
        deadline_s = time.monotonic() + patience_s
        where = f"the {self._coordinator}, at {info.address} on port {info.port}"
        while True:
            try:
                return self._introduce(info)
            except WrongKey:
                raise TrainingError(f"This node and {where}, have different attempt keys.") from None
            except BadFrame as error:
                raise TrainingError(f"Can't join {where}: {error}.") from None
            except OSError as error:
                if info.is_replacement and isinstance(error, ConnectionRefusedError):
                    raise Finished from None
                if time.monotonic() > deadline_s:
                    raise TrainingError(
                        f"Can't reach {where}, after {show_duration(patience_s)} ({error}). "
                        "Check that it has started, and that no firewall closes the port."
                    ) from None
            time.sleep(_RETRY_S)

    def _introduce(self, info: RankInfo) -> Channel:
        connection = socket.create_connection((info.address, info.port), self._spec.liveness)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            channel = Channel(connection, self._spec.liveness)
            channel.introduce(info.key, {"rank": info.rank, "name": info.name, "per_node": info.per_node})
            on_failure.pop_all()
        return channel

    def _read_all(self) -> None:
        ending: Exception
        try:
            while (frame := self._channel.receive()).kind != "end":
                self._handle(frame)
            kinds = {"finished": Finished, "stopped": Stopped, "failed": PeerFailure}
            ending = kinds[frame.fields["outcome"]](frame.fields["reason"])
        except TimeoutError:
            ending = PeerFailure(
                f"The {self._coordinator}, was silent for {show_duration(self._spec.liveness)}. "
                "It is frozen, or this node is cut off from it."
            )
        except OSError:
            ending = PeerFailure(
                f"The {self._coordinator}, closed the connection. It has died, or has shut this node out."
            )
        except Exception as error:
            # Such as no memory for a reply. Heartbeats must not go on for a rank that can't hear.
            ending = error
        with self._changed:
            self._ending = ending
            self._replace_view(View(self._view.generation, []))
        self._channel.close()

    def _handle(self, frame: Frame) -> None:
        if frame.kind == "stop":
            self.stopping = True
        elif frame.kind == "group":
            self._replace_view(View(frame.fields["generation"], frame.fields["members"]))
        elif future := self._replies.get(frame.fields["id"]):
            future.set_result(frame)

    def _replace_view(self, view: View) -> None:
        with self._changed:
            self._view.over.set_result(None)
            self._view = view
            self._changed.notify_all()
