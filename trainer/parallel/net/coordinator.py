"""The coordinator: threads beside rank 0 that decide who is in the group, and serve its requests."""

import contextlib
import ipaddress
import socket
import threading
import time
from typing import Any, Literal

from gpufleet.ddp_spec import DdpSpec
from gpufleet.units import show_duration

from ...errors import TrainingError
from ..rank_info import Place
from .channel import Channel
from .exchange import Exchange
from .frames import Frame

Outcome = Literal["finished", "stopped", "failed"]

# A peer's death breaks the collective too, so one break says nothing. Several with no round between do.
_MAX_BREAKS = 3
_FAREWELL_S = 2


def listen(place: Place) -> socket.socket:
    """On the job's address alone where that is one of this host's, and otherwise on all of them."""
    try:
        family = socket.AF_INET6 if ":" in place.address else socket.AF_INET
        # A host's own name may stand for loopback there, and for its real address everywhere else.
        with contextlib.suppress(ValueError, OSError):
            ipaddress.ip_address(place.address)
            return socket.create_server((place.address, place.port), family=family, backlog=1024)
        return socket.create_server(("", place.port), family=family, backlog=1024)
    except OSError as error:
        raise TrainingError(
            f"Can't listen on port {place.port} of {place.name}: {error.strerror}. Free it, or use another."
        ) from None


class Hub:
    """A node is in the group with all its ranks or with none, and a lost node never comes back."""

    def __init__(self, listener: socket.socket, place: Place, spec: DdpSpec) -> None:
        self._listener, self._place, self._spec = listener, place, spec
        self._lock = threading.RLock()
        self._channels: dict[int, Channel] = {}
        self._threads: list[threading.Thread] = []
        self._names = {node: place.name_of(node) for node in range(place.nodes)}
        self._ready: set[int] = set()
        self._lost: list[int] = []
        self._members: list[int] = []
        self._generation = 0
        self._breaks = 0
        self._exchange: Exchange | None = None
        self._stop: Frame | None = None
        self._end: Frame | None = None
        self._deadline = threading.Timer(spec.join_timeout, self._give_up_on_absent)
        self._deadline.daemon = True
        self._deadline.start()
        threading.Thread(target=self._accept, name="hub", daemon=True).start()

    @property
    def lost_nodes(self) -> list[int]:
        return sorted(self._lost)

    @property
    def bytes_sent(self) -> int:
        return sum(channel.bytes_sent for rank, channel in list(self._channels.items()) if rank)

    def has_lost(self, rank: int) -> bool:
        return self._node_of(rank) in self._lost

    def at_boundary(self) -> None:
        """A round is committed, so this is the time for waiting nodes to join."""
        with self._lock:
            self._breaks = 0
            if self._ready_ranks() != self._members:
                self._regroup()

    def end(self, outcome: Outcome, reason: str = "") -> None:
        with self._lock:
            if self._end is None:
                self._end = Frame("end", {"outcome": outcome, "reason": reason})
                for channel in self._channels.values():
                    self._dismiss(channel, self._end)

    def close(self) -> None:
        """Gives the ranks a moment to hear how it ended."""
        self._deadline.cancel()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        deadline_s = time.monotonic() + _FAREWELL_S
        for thread in self._threads:
            thread.join(max(0, deadline_s - time.monotonic()))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel = Channel(self._listener.accept()[0], self._spec.liveness)
                thread = threading.Thread(target=self._serve, args=(channel,), name="hub peer", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(OSError):
            hello = channel.admit(self._place.key)
            with self._lock:
                if refusal := self._end or self._refusal(hello):
                    self._dismiss(channel, refusal)
                    return
                self._channels[hello["rank"]] = channel
                self._names[self._node_of(hello["rank"])] = hello["name"]
            cause = self._listen_to(hello["rank"], channel)
            with self._lock:
                self._lose(self._node_of(hello["rank"]), cause)

    def _refusal(self, hello: dict[str, Any]) -> Frame | None:
        node = self._node_of(hello["rank"])
        if hello["per_node"] != self._place.per_node:
            return _shut_out(f"has {hello['per_node']} ranks, and the coordinator has {self._place.per_node}")
        if node in self._lost or hello["rank"] in self._channels:
            return _shut_out(f"came as node {node}, whose place is taken or was given up")
        if node >= self._place.nodes and self._spec.min_nodes is None:
            return _shut_out("came as a replacement, and only a job with min_nodes takes one")
        return None

    def _listen_to(self, rank: int, channel: Channel) -> str:
        """Serves the rank until it is gone, and says how it went."""
        try:
            while True:
                frame = channel.receive()
                with self._lock:
                    if self._end is None and self._node_of(rank) not in self._lost:
                        self._handle(rank, frame)
        except TimeoutError:
            return f"was silent for {show_duration(self._spec.liveness)}, so it is frozen or cut off"
        except OSError:
            return "closed its connection, so it was stopped or has died"
        except Exception as error:
            # This thread's silent death would leave every rank waiting for an answer.
            self.end("failed", f"The coordinator failed to serve rank {rank}: {error!r}")
            raise

    def _handle(self, rank: int, frame: Frame) -> None:
        node = self._node_of(rank)
        if frame.kind == "ready":
            self._ready.add(rank)
            self._start_if_ready()
        elif frame.kind == "failed":
            self._lose(node, f"failed: {frame.fields['reason']}")
        elif frame.kind == "stop":
            self._stop = frame
            self._tell_members(frame)
        elif frame.fields["generation"] != self._generation or self._exchange is None:
            return
        elif frame.kind == "broken":
            self._on_broken(node, frame.fields["reason"])
        else:
            self._exchange.handle(rank, frame)

    def _on_broken(self, node: int, reason: str) -> None:
        self._breaks += 1
        if self._breaks < _MAX_BREAKS:
            self._regroup()
            return
        self.end(
            "failed",
            f"Node {self._names[node]} reaches the coordinator, but its collective keeps failing ({reason}). "
            "Let the nodes reach each other on all ports, or set ddp.backend to server.",
        )

    def _give_up_on_absent(self) -> None:
        cause = f"did not join within {show_duration(self._spec.join_timeout)}"
        with self._lock:
            for rank in range(self._place.nodes * self._place.per_node):
                if rank not in self._channels:
                    self._lose(self._node_of(rank), f"{cause}; check that it can reach {self._address()}")

    def _address(self) -> str:
        return f"{self._place.address} on port {self._place.port}"

    def _lose(self, node: int, cause: str) -> None:
        if self._end or node in self._lost:
            return
        self._lost.append(node)
        news = f"Node {self._names[node]} {cause.rstrip('.')}."
        left = {self._node_of(rank) for rank in self._ready_ranks()}
        if not self._generation:
            left |= set(range(self._place.nodes)) - set(self._lost)
        if node == 0 or self._spec.min_nodes is None:
            self.end("failed", news)
        elif len(left) < self._spec.min_nodes:
            self.end("failed", f"{news} That leaves {len(left)}, and min_nodes is {self._spec.min_nodes}.")
        else:
            print(f"{news} Training goes on without it.", flush=True)
            for rank, channel in self._channels.items():
                if self._node_of(rank) == node:
                    self._dismiss(channel, _shut_out(cause))
            if node * self._place.per_node in self._members:
                self._regroup()
            self._start_if_ready()

    def _start_if_ready(self) -> None:
        awaited = set(range(self._place.nodes)) - set(self._lost)
        if not self._generation and awaited <= {self._node_of(rank) for rank in self._ready_ranks()}:
            self._regroup()

    def _ready_ranks(self) -> list[int]:
        size = self._place.per_node
        nodes = sorted({self._node_of(rank) for rank in self._ready} - set(self._lost))
        whole = [ranks for n in nodes if self._ready.issuperset(ranks := range(n * size, (n + 1) * size))]
        return [rank for ranks in whole for rank in ranks]

    def _regroup(self) -> None:
        self._generation += 1
        self._members = self._ready_ranks()
        self._exchange = Exchange(
            self._members, self._spec.max_staleness, lambda rank, frame: self._channels[rank].send(frame)
        )
        if self._stop:
            self._tell_members(self._stop)
        self._tell_members(Frame("group", {"generation": self._generation, "members": self._members}))

    def _tell_members(self, frame: Frame) -> None:
        for rank in self._members:
            self._channels[rank].send(frame)

    def _node_of(self, rank: int) -> int:
        return rank // self._place.per_node

    @staticmethod
    def _dismiss(channel: Channel, farewell: Frame) -> None:
        channel.send(farewell)
        channel.finish()


def _shut_out(cause: str) -> Frame:
    return Frame("end", {"outcome": "failed", "reason": f"This node was shut out: it {cause.rstrip('.')}."})
