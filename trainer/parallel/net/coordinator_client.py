"""A rank's client of the coordinator. Every wait on a peer goes through it, so any can be interrupted."""

import contextlib
import itertools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from gpufleet.ddp_spec import DdpSpec
from gpufleet.units import show_duration

from ...errors import TrainingError
from ..rank_info import RankInfo
from .activity import Activity, send_pulses
from .channel import REVISION, Channel, WrongKey
from .frames import BadFrame, Frame, no_bytes
from .threads import join_all

T = TypeVar("T")

STOPPED = 128 + signal.SIGTERM
# Ignored unless it has a handler, and of no other use here.
INTERRUPT = signal.SIGURG
_RETRY_S = 0.05
_STDERR = 2


class Regroup(Exception):
    """The group being waited on has ended. `CoordinatorClient.next_view` gives the next one."""


class Finished(Exception):
    """Training is complete, or needs this node no more."""


class Stopped(Exception):
    """The job was asked to stop, and has."""


class PeerFailure(TrainingError):
    """Training can't go on here, through no fault of this rank's own state."""


@dataclass(frozen=True)
class View:
    generation: int
    members: list[int]
    lead_idles: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """What `policy: auto` has chosen, in place of the job's own settings."""
    revision: int = 1
    """Of the oldest trainer among the ranks."""
    over: Future[None] = field(default_factory=Future)
    activity: Activity = field(default_factory=Activity)

    @property
    def workers(self) -> list[int]:
        return self.members[self.lead_idles :]

    def check(self) -> None:
        if self.over.done():
            raise Regroup

    def wait(self, future: Future[T]) -> T:
        either: list[Future[Any]] = [future, self.over]
        with self.activity.waiting():
            wait(either, return_when=FIRST_COMPLETED)
        if not future.done():
            raise Regroup
        return future.result()


def _report(ending: Exception) -> int:
    """Print how the job ended, and return the exit code for that."""
    if isinstance(ending, Finished | Stopped):
        print(ending, flush=True)
        return STOPPED if isinstance(ending, Stopped) else 0
    print(f"TrainingError: {ending}", file=sys.stderr, flush=True)
    return 1


class CoordinatorClient:
    def __init__(self, info: RankInfo, spec: DdpSpec) -> None:
        self._info, self.spec = info, spec
        self.activity = Activity()
        self.exit_code_for: Callable[[Exception], int] = _report
        """Reports the ending of a hung rank, whose training thread can't."""
        self.hung_at_end: list[int] = []
        self.was_left_out = False
        """Whether a group has trained without this rank, so that its state is out of date."""
        self._coordinator = f"coordinator, node {info.name_of(0)}"
        self._channel = self._connect(info)
        self._ids = itertools.count()
        self._replies: dict[int, Future[Frame]] = {}
        self._changed = threading.Condition()
        self._view = View(0, [])
        self._ending: Exception | None = None
        self.stopping = False
        self._over = threading.Event()
        self._pulses = threading.Thread(target=self._send_pulses, name="pulses", daemon=True)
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
        self._over.set()
        self._channel.finish()
        join_all(filter(threading.Thread.is_alive, [self._reader, self._pulses]))

    def _connect(self, info: RankInfo) -> Channel:
        # The coordinator was listening before any replacement was made, so one need not wait for it.
        patience_s = self.spec.liveness if info.is_replacement else self.spec.join_timeout
        deadline_s = time.monotonic() + patience_s
        where = f"the {self._coordinator}, at {info.address} on port {info.port}"
        while True:
            try:
                return self._introduce(name=info.name, per_node=info.per_node, revision=REVISION)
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

    def _introduce(self, **about: Any) -> Channel:
        info = self._info
        connection = socket.create_connection((info.address, info.port), self.spec.liveness)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            channel = Channel(connection, self.spec.liveness)
            channel.introduce(info.key, {"rank": info.rank, **about})
            on_failure.pop_all()
        return channel

    def _send_pulses(self) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            # The coordinator shares rank 0's GIL, so that rank's stack goes straight to the log.
            dump_to = _STDERR
            if self._info.rank:
                raw = self._introduce(raw=True)
                dump_to = stack.enter_context(contextlib.closing(raw)).fileno()
            timeout_s = min(self.spec.stall_limit_s, self.spec.liveness)
            send_pulses(
                self.activity, lambda pulse: self.tell("pulse", **vars(pulse)), dump_to, timeout_s, self._over
            )

    def _read_all(self) -> None:
        ending: Exception
        try:
            while (frame := self._channel.receive()).kind != "end":
                self._handle(frame)
            kinds = {"finished": Finished, "stopped": Stopped, "failed": PeerFailure}
            ending = kinds[frame.fields["outcome"]](frame.fields["reason"])
            self.hung_at_end = frame.fields.get("hung", [])
            if self._info.rank in self.hung_at_end:
                self._leave(ending)
        except TimeoutError:
            ending = PeerFailure(
                f"The {self._coordinator}, was silent for {show_duration(self.spec.liveness)}. "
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
        self._over.set()
        self._channel.close()

    def _leave(self, ending: Exception) -> None:
        """End the process from this thread, as its training thread hangs."""
        if not self._info.rank:
            # The coordinator's threads are in this process, and are still telling the other ranks.
            time.sleep(1)
        os._exit(self.exit_code_for(ending))

    def _handle(self, frame: Frame) -> None:
        if frame.kind == "stop":
            self.stopping = True
        elif frame.kind == "interrupt":
            signal.pthread_kill(self.activity.thread_id, INTERRUPT)
        elif frame.kind == "group":
            view = View(**frame.fields, activity=self.activity)
            self.was_left_out |= self._info.rank not in view.members
            if len(view.members) > 1 and view.revision >= REVISION and self._pulses.ident is None:
                self._pulses.start()
            self._replace_view(view)
        elif future := self._replies.get(frame.fields["id"]):
            future.set_result(frame)

    def _replace_view(self, view: View) -> None:
        with self._changed:
            self._view.over.set_result(None)
            self._view = view
            self._changed.notify_all()
