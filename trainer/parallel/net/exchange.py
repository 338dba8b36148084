"""Serves the requests of one generation of the group. All its state is dropped when the members change."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..compression import CODECS, EXACT
from .frames import Frame, no_bytes
from .parameter_server import ParameterServer, Refused

Requests = dict[int, Frame]


class Exchange:
    """Answers some requests at once, some when a condition holds, and the rest when all have asked."""

    def __init__(self, members: list[int], max_staleness: int, send: Callable[[int, Frame], None]) -> None:
        self._members = members
        self._send = send
        self._server = ParameterServer(members, max_staleness)
        self._values: dict[str, Tensor] = {}
        self._reached = {rank: [0, 0] for rank in members}
        self._waiting: list[tuple[int, Frame]] = []
        self._arrived: Requests = {}
        self._alone = {"set": self._set, "get": self._wait, "pace": self._wait_for_peers, "push": self._push}
        self._together = {
            "gather": self._gather,
            "hand over": self._hand_over,
            "sum": self._sum,
            "load": self._load,
            "push all": self._push_all,
            "pull": self._pull,
        }

    def handle(self, rank: int, request: Frame) -> None:
        requests = {rank: request}
        try:
            if request.kind in self._alone:
                self._alone[request.kind](rank, request)
                return
            self._arrived[rank] = request
            if len(self._arrived) == len(self._members):
                requests, self._arrived = dict(sorted(self._arrived.items())), {}
                if len(kinds := {frame.kind for frame in requests.values()}) > 1:
                    raise Refused(f"the ranks are out of step, asking for {' and '.join(sorted(kinds))}")
                self._together[request.kind](requests)
        except Refused as refusal:
            self._answer(requests, refused=str(refusal))

    def _answer(self, requests: Requests, payload: Tensor | None = None, **fields: Any) -> None:
        payload = no_bytes() if payload is None else payload
        for rank, request in requests.items():
            self._send(rank, Frame("reply", {"id": request.fields["id"], **fields}, payload))

    def _set(self, rank: int, request: Frame) -> None:
        self._values[request.fields["key"]] = request.payload
        self._answer({rank: request})
        self._release()

    def _wait_for_peers(self, rank: int, request: Frame) -> None:
        self._reached[rank] = request.fields["reached"]
        self._wait(rank, request)

    def _wait(self, rank: int, request: Frame) -> None:
        self._waiting.append((rank, request))
        self._release()

    def _release(self) -> None:
        waiting, self._waiting = self._waiting, []
        for rank, request in waiting:
            if request.kind == "pace" and min(self._reached.values()) >= request.fields["needs"]:
                self._answer({rank: request})
            elif request.kind == "get" and (request.fields["key"] in self._values or request.fields["now"]):
                value = self._values.get(request.fields["key"])
                if request.fields.get("takes"):
                    self._values.pop(request.fields["key"], None)
                self._answer({rank: request}, value, found=value is not None)
            else:
                self._waiting.append((rank, request))

    def _gather(self, requests: Requests) -> None:
        self._answer(requests, values=[request.fields["value"] for request in requests.values()])

    def _hand_over(self, requests: Requests) -> None:
        payload = requests[requests[0].fields.get("source", 0)].payload
        for rank, request in requests.items():
            self._answer({rank: request}, payload if request.fields["wanted"] else None)

    def _sum(self, requests: Requests) -> None:
        codec, length = CODECS[requests[0].fields["codec"]], requests[0].fields["length"]
        payloads = {rank: request.payload for rank, request in requests.items()}
        self._answer(requests, codec.encode_sum(self._server.add_up(payloads, codec, length)))

    def _load(self, requests: Requests) -> None:
        lead = requests[0]
        self._server.load(EXACT.decode(lead.payload, lead.fields["length"]), lead.fields["version"])
        self._answer(requests)

    def _push(self, rank: int, request: Frame) -> None:
        asked = request.fields
        applied = self._server.push(
            rank, request.payload, CODECS[asked["codec"]], asked["lr"], asked["version"]
        )
        self._pull({rank: request}, applied=applied)

    def _push_all(self, requests: Requests) -> None:
        asked = requests[0].fields
        gradients = {rank: (request.payload, request.fields["weight"]) for rank, request in requests.items()}
        self._server.push_all(gradients, CODECS[asked["codec"]], asked["lr"], asked["max_norm"])
        self._pull(requests)

    def _pull(self, requests: Requests, **fields: Any) -> None:
        self._answer(requests, EXACT.encode(self._server.parameters), version=self._server.version, **fields)
