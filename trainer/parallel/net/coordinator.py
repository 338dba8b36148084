"""The coordinator: threads beside rank 0 that decide who is in the group, and serve its requests."""

import contextlib
import ipaddress
import socket
import threading
from typing import Any, Literal

from gpufleet.ddp_spec import DdpSpec
from gpufleet.units import show_duration

from ...errors import TrainingError
from ..rank_info import RankInfo
from .channel import Channel
from .exchange import Exchange
from .frames import Frame
from .threads import join_all

Outcome = Literal["finished", "stopped", "failed"]

# A peer's death breaks the collective too, so one break says nothing. Several with no round between do.
_MAX_BREAKS = 3


def listen(info: RankInfo) -> socket.socket:
    """Listen on the job's address if that is one of this host's, and otherwise on all addresses."""
    try:
        family = socket.AF_INET6 if ":" in info.address else socket.AF_INET
        # A host's own name may stand for loopback there, and for its real address everywhere else.
        with contextlib.suppress(ValueError, OSError):
            ipaddress.ip_address(info.address)
            return socket.create_server((info.address, info.port), family=family, backlog=1024)
        return socket.create_server(("", info.port), family=family, backlog=1024)
    except OSError as error:
        raise TrainingError(
            f"Can't listen on port {info.port} of {info.name}: {error.strerror}. Free it, or use another."
        ) from None


class Coordinator:
    """Tracks membership. A node is in the group with all its ranks or none, and a lost one never returns."""

    def __init__(self, listener: socket.socket, info: RankInfo, spec: DdpSpec) -> None:
        self._listener, self._info, self._spec = listener, info, spec
        self._lock = threading.RLock()
        self._channels: dict[int, Channel] = {}
        self._threads: list[threading.Thread] = []
        self._names = {node: info.name_of(node) for node in range(info.nodes)}
        self._ready: set[int] = set()
        self._lost: list[int] = []
        self._members: list[int] = []
        self._generation = 0
        self._breaks = 0
        self._exchange: Exchange | None = None
        self._stop: Frame | None = None
        self._end: Frame | None = None
        self._deadline = threading.Timer(spec.join_timeout, self._drop_absent_nodes)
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
        """Let waiting nodes join, now that a round is committed."""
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
        """Stop listening, and give the ranks a moment to receive the outcome."""
        self._deadline.cancel()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        join_all(self._threads)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel = Channel(self._listener.accept()[0], self._spec.liveness)
                thread = threading.Thread(target=self._serve, args=(channel,), name="hub peer", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(OSError):
            hello = channel.admit(self._info.key)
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
        if hello["per_node"] != self._info.per_node:
            return _shut_out(f"has {hello['per_node']} ranks, and the coordinator has {self._info.per_node}")
        if node in self._lost or hello["rank"] in self._channels:
            return _shut_out(f"came as node {node}, whose place is taken or was given up")
        if node >= self._info.nodes and self._spec.min_nodes is None:
            return _shut_out("came as a replacement, and only a job with min_nodes takes one")
        return None

    def _listen_to(self, rank: int, channel: Channel) -> str:
        """Serve the rank until it is gone, and return the cause."""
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

    def _drop_absent_nodes(self) -> None:
        cause = f"did not join within {show_duration(self._spec.join_timeout)}"
        with self._lock:
            for rank in range(self._info.nodes * self._info.per_node):
                if rank not in self._channels:
                    self._lose(self._node_of(rank), f"{cause}; check that it can reach {self._address()}")

    def _address(self) -> str:
        return f"{self._info.address} on port {self._info.port}"

    def _lose(self, node: int, cause: str) -> None:
        if self._end or node in self._lost:
            return
        self._lost.append(node)
        message = f"Node {self._names[node]} {cause.rstrip('.')}."
        left = {self._node_of(rank) for rank in self._ready_ranks()}
        if not self._generation:
            left |= set(range(self._info.nodes)) - set(self._lost)
        if node == 0 or self._spec.min_nodes is None:
            self.end("failed", message)
        elif len(left) < self._spec.min_nodes:
            self.end("failed", f"{message} That leaves {len(left)}, and min_nodes is {self._spec.min_nodes}.")
        else:
            print(f"{message} Training goes on without it.", flush=True)
            for rank, channel in self._channels.items():
                if self._node_of(rank) == node:
                    self._dismiss(channel, _shut_out(cause))
            if node * self._info.per_node in self._members:
                self._regroup()
            self._start_if_ready()

    def _start_if_ready(self) -> None:
        awaited = set(range(self._info.nodes)) - set(self._lost)
        if not self._generation and awaited <= {self._node_of(rank) for rank in self._ready_ranks()}:
            self._regroup()

    def _ready_ranks(self) -> list[int]:
        size = self._info.per_node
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
        return rank // self._info.per_node

    @staticmethod
    def _dismiss(channel: Channel, last_frame: Frame) -> None:
        channel.send(last_frame)
        channel.finish()


def _shut_out(cause: str) -> Frame:
    return Frame("end", {"outcome": "failed", "reason": f"This node was shut out: it {cause.rstrip('.')}."})
