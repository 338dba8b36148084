"""The coordinator: threads beside rank 0 that decide who is in the group, and serve its requests."""

import contextlib
import ipaddress
import socket
import threading
from collections.abc import Collection
from typing import Any, Literal

from gpufleet.ddp_spec import DdpSpec
from gpufleet.units import show_duration

from ...errors import TrainingError
from ..rank_info import RankInfo
from .channel import REVISION, Channel
from .exchange import Exchange
from .frames import Frame
from .roster import Lineup, Roster
from .stalls import Pulse
from .threads import join_all
from .watch import Watch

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
    """Tracks membership. A node is lost with all its ranks, and never returns.

    A single rank may be left out of the group for a while, because it hangs or `policy: auto` benched it.
    """

    def __init__(self, listener: socket.socket, info: RankInfo, spec: DdpSpec) -> None:
        self._listener, self._info, self._spec = listener, info, spec
        self._lock = threading.RLock()
        self._channels: dict[int, Channel] = {}
        self._threads: list[threading.Thread] = []
        self._names = {node: info.name_of(node) for node in range(info.nodes)}
        self._revisions: dict[int, int] = {}
        self._watch = Watch(spec.stall_limit_s)
        self._roster = Roster(info.per_node, self._watch.hung, spec.stall_limit_s)
        self._lineup = Lineup()
        self._settings: dict[str, Any] = {}
        self._timings: list[tuple[int, list[float]]] = []
        self.collective_fails = False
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
    def bytes_sent(self) -> int:
        return sum(channel.bytes_sent for rank, channel in list(self._channels.items()) if rank)

    def departures(self) -> dict[str, list[int]]:
        """List the nodes that have left the job, by cause. The hung ones are among the lost."""
        with self._lock:
            roster = self._roster
            lost = sorted(set(roster.gone) - set(roster.released))
            hung = [node for node in lost if all(rank in self._watch.hung for rank in roster.ranks_of(node))]
            return {"lost_nodes": lost, "hung_nodes": hung, "released_nodes": sorted(roster.released)}

    def state_of(self, rank: int) -> str:
        with self._lock:
            node = self._node_of(rank)
            if node in self._roster.released:
                return "released"
            if rank in self._watch.hung:
                return "hung"
            if node in self._roster.gone:
                return "lost"
            return "training" if rank in self._lineup.workers else "benched"

    def able_ranks(self) -> list[int]:
        with self._lock:
            return self._roster.able()

    def take_timings(self) -> list[tuple[int, list[float]]]:
        """Return the speeds that benched ranks have reported since the last call."""
        with self._lock:
            timings, self._timings = self._timings, []
            return timings

    def at_boundary(self) -> None:
        """Let waiting ranks join, now that a round is committed."""
        with self._lock:
            self._breaks = 0
            if self._roster.lineup() != self._lineup:
                self._regroup()

    def adopt(self, settings: dict[str, Any], benched: Collection[int]) -> None:
        """Form a new group that trains with `settings` in place of the job's own, and without `benched`."""
        with self._lock:
            self._settings, self._roster.benched = settings, set(benched)
            self._regroup()

    def release(self, node: int) -> None:
        """Let a node go if none of its ranks is in the group, and the job keeps its `min_nodes`."""
        with self._lock:
            nodes = self._roster.nodes()
            is_spare = node in nodes and not set(self._roster.ranks_of(node)) & set(self._lineup.members)
            if is_spare and len(nodes) > (self._spec.min_nodes or 1):
                message = f"Node {self._names[node]} slows the job, and is given back."
                print(message, flush=True)
                self._roster.released.append(node)
                self._remove(node, "finished", message)

    def give_up_hung_nodes(self) -> None:
        """Stop waiting for hung nodes to recover, as the job is ending."""
        with self._lock:
            for node in self._hung_nodes():
                self._give_up(node, is_loss=False)

    def end(self, outcome: Outcome, reason: str = "") -> None:
        with self._lock:
            if self._end is None:
                # The members have come to the end, so none of them hangs, whatever its last pulse said.
                for rank in self._lineup.members if outcome != "failed" else ():
                    self._watch.hung.pop(rank, None)
                self._end = self._ending(outcome, reason)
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
            if hello.get("raw"):
                self._read_dumps(hello["rank"], channel)
                return
            with self._lock:
                if refusal := self._end or self._refusal(hello):
                    self._dismiss(channel, refusal)
                    return
                self._channels[hello["rank"]] = channel
                self._revisions[hello["rank"]] = hello.get("revision", 1)
                self._names[self._node_of(hello["rank"])] = hello["name"]
            cause = self._listen_to(hello["rank"], channel)
            with self._lock:
                self._lose(self._node_of(hello["rank"]), cause)

    def _read_dumps(self, rank: int, channel: Channel) -> None:
        """Read the stack that a rank sends while its GIL is held. A frozen or cut-off rank sends none."""
        while text := channel.receive_text():
            with self._lock:
                self._watch.dumped(rank, text)
                self._channels[rank].is_patient = True

    def _refusal(self, hello: dict[str, Any]) -> Frame | None:
        node = self._node_of(hello["rank"])
        if hello["per_node"] != self._info.per_node:
            return _shut_out(f"has {hello['per_node']} ranks, and the coordinator has {self._info.per_node}")
        if node in self._roster.gone or hello["rank"] in self._channels:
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
                    if self._end is None and self._node_of(rank) not in self._roster.gone:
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
            self._roster.ready.add(rank)
            self._start_if_ready()
        elif frame.kind == "pulse":
            self._on_pulse(rank, Pulse(**frame.fields))
        elif frame.kind == "interrupted":
            print("Rank 0 was interrupted. It goes on coordinating, and the others do its work.", flush=True)
            self._watch.hung.pop(0, None)
            self._roster.rest_lead()
            self._regroup()
        elif frame.kind == "failed":
            self._lose(node, f"failed: {frame.fields['reason']}")
        elif frame.kind == "timed":
            self._timings.append((rank, frame.fields["speed"]))
        elif frame.kind == "stop":
            self._stop = frame
            self._tell_members(frame)
        elif frame.fields["generation"] != self._generation or self._exchange is None:
            return
        elif frame.kind == "broken":
            self._on_broken(node, frame.fields["reason"])
        else:
            self._exchange.handle(rank, frame)

    def _on_pulse(self, rank: int, pulse: Pulse) -> None:
        self._channels[rank].is_patient = False
        if self._watch.heard(rank, pulse):
            print(f"{self._name_of(rank)} has moved again, and takes part as before.", flush=True)
        for hung in self._watch.find_hung(self._roster.present(), self._lineup.members):
            self._on_hang(hung)
        # A hung member may be a rank 0 with long work of its own, so the job fails only if its owner asked.
        for hung in self._lineup.members if self._spec.stall_timeout else ():
            if hung in self._watch.hung and self._watch.is_past_hope(hung):
                self.end(
                    "failed",
                    f"{self._name_of(hung)} {self._watch.hung[hung].cause}, and the job can't go on without "
                    "it. Its stack is in rank 0's log. If it was only slow, raise ddp.stall_timeout.",
                )
        for node in self._hung_nodes():
            ranks = self._roster.ranks_of(node)
            # An elastic job can get a replacement. But a first batch may be only slow.
            is_replaced = self._spec.min_nodes and not any(self._watch.hung[r].pulse.is_first for r in ranks)
            if is_replaced or all(map(self._watch.is_past_hope, ranks)):
                self._give_up(node, is_loss=self._spec.min_nodes is not None)

    def _hung_nodes(self) -> list[int]:
        """List the nodes whose ranks have all hung, and that the group trains without."""
        in_group = {self._node_of(rank) for rank in self._lineup.members}
        return [node for node in self._roster.hung_nodes() if node not in in_group]

    def _on_hang(self, rank: int) -> None:
        hang = self._watch.hung[rank]
        print(f"{self._name_of(rank)} {hang.cause}. Its stack, most recent call last:", flush=True)
        print(hang.pulse.stack.rstrip(), flush=True)
        has_cover = any(other not in self._watch.hung for other in self._roster.able())
        if not has_cover or rank not in self._lineup.members:
            return
        if rank:
            print(f"Training goes on without rank {rank}.", flush=True)
            self._regroup()
        elif self._revision() >= REVISION:
            self._channels[0].send(Frame("interrupt"))

    def _give_up(self, node: int, is_loss: bool) -> None:
        cause = self._watch.hung[self._roster.ranks_of(node)[0]].cause
        if is_loss:
            self._lose(node, cause)
        else:
            # The node ends well, because its failure would fail a job that has no `min_nodes`.
            self._remove(node, "finished", f"This node was shut out: it {cause}. The job goes on without it.")

    def _on_broken(self, node: int, reason: str) -> None:
        self._breaks += 1
        if self._breaks == _MAX_BREAKS and self._spec.leaves_open("backend") and not self.collective_fails:
            print(f"The collective keeps failing ({reason}), so sums go through the server.", flush=True)
            self.collective_fails, self._breaks = True, 0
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
        roster = self._roster
        if self._end or node in roster.gone:
            return
        message = f"Node {self._names[node]} {cause.rstrip('.')}."
        left = set(roster.nodes())
        if not self._generation:
            left |= set(range(self._info.nodes)) - set(roster.gone)
        left.discard(node)
        if self._spec.min_nodes is None and node in self._hung_nodes():
            self._give_up(node, is_loss=False)
        elif node == 0 or self._spec.min_nodes is None:
            roster.gone.append(node)
            self.end("failed", message)
        elif len(left) < self._spec.min_nodes:
            roster.gone.append(node)
            self.end("failed", f"{message} That leaves {len(left)}, and min_nodes is {self._spec.min_nodes}.")
        else:
            print(f"{message} Training goes on without it.", flush=True)
            self._remove(node, "failed", _shut_out(cause).fields["reason"])
            self._start_if_ready()

    def _remove(self, node: int, outcome: Outcome, reason: str) -> None:
        self._roster.gone.append(node)
        for rank in self._roster.ranks_of(node):
            if rank in self._channels:
                self._dismiss(self._channels[rank], self._ending(outcome, reason))
        if set(self._roster.ranks_of(node)) & set(self._lineup.members):
            self._regroup()

    def _ending(self, outcome: Outcome, reason: str) -> Frame:
        return Frame("end", {"outcome": outcome, "reason": reason, "hung": list(self._watch.hung)})

    def _start_if_ready(self) -> None:
        awaited = set(range(self._info.nodes)) - set(self._roster.gone)
        if not self._generation and awaited <= set(self._roster.nodes()):
            self._regroup()

    def _regroup(self) -> None:
        self._generation += 1
        lineup = self._lineup = self._roster.lineup()
        self._exchange = Exchange(
            lineup.members, self._spec.max_staleness, lambda rank, frame: self._channels[rank].send(frame)
        )
        if self._stop:
            self._tell_members(self._stop)
        view = {
            "generation": self._generation,
            "members": lineup.members,
            "lead_idles": lineup.lead_idles,
            "settings": self._settings | ({"backend": "server"} if self.collective_fails else {}),
            "revision": self._revision(),
        }
        for rank in self._roster.present():
            self._channels[rank].send(Frame("group", view))

    def _revision(self) -> int:
        return min(self._revisions[rank] for rank in self._roster.present())

    def _tell_members(self, frame: Frame) -> None:
        for rank in self._lineup.members:
            self._channels[rank].send(frame)

    def _name_of(self, rank: int) -> str:
        return f"Rank {rank} on {self._names[self._node_of(rank)]}"

    def _node_of(self, rank: int) -> int:
        return rank // self._info.per_node

    @staticmethod
    def _dismiss(channel: Channel, last_frame: Frame) -> None:
        channel.send(last_frame)
        channel.finish()


def _shut_out(cause: str) -> Frame:
    return Frame("end", {"outcome": "failed", "reason": f"This node was shut out: it {cause.rstrip('.')}."})
