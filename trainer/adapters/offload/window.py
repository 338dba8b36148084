"""The streamed weights that are on the device: as many as fit, with the next ones already on their way.

Passes use the weights in the same order each time, forward and then back. So the window knows what comes
next, and evicts the weight that is needed last. Room beyond a few blocks holds weights for good. Those are
spread over the model, so that the fetching is spread over the computing, and they need no place in RAM.
"""

import contextlib
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .stored import Piece
from .tiers import Experts, Tiers, Weight

# Weights, of which a block has about ten.
_MOST_AHEAD = 40


@dataclass
class _Held:
    tensor: Tensor
    asked: set[Piece] = field(default_factory=set)
    arriving: list[Future[None]] = field(default_factory=list)

    def wait(self) -> None:
        # A failed copy stays in the list, so that the half-filled tensor is never used.
        for copy in self.arriving:
            copy.result()
        self.arriving.clear()


class _Order:
    """The weights that a pass uses, one after another."""

    def __init__(self, uses: Sequence[Weight]) -> None:
        self.uses = uses
        self._places: dict[Weight, list[int]] = defaultdict(list)
        for place, weight in enumerate(uses):
            self._places[weight].append(place)

    def next_use(self, weight: Weight, start: int) -> float:
        """Return the place of a weight's first use from `start` on, counting on into the next pass."""
        if not (places := self._places[weight]):
            return math.inf
        at = bisect_left(places, start)
        return places[at] if at < len(places) else len(self.uses) + places[0]


class Window:
    def __init__(
        self, forward: Sequence[Weight], tiers: Tiers, device: torch.device, capacity: int, ahead: int
    ) -> None:
        """`forward` guesses a forward pass's order. Up to `ahead` bytes are fetched before their use."""
        self.tiers, self.device, self._capacity, self.ahead = tiers, device, capacity, ahead
        self.total_bytes = sum(weight.nbytes for weight in forward)
        self._orders = {False: _Order(forward), True: _Order([*forward, *reversed(forward[:-1])])}
        self._order, self._place = self._orders[False], 0
        self._used: list[Weight] = []
        self._weights, self._resident = forward, set[Weight]()
        self._routed: dict[str, Experts] = {}
        self._held: dict[Weight, _Held] = {}
        self._held_bytes = 0
        self._copier = ThreadPoolExecutor(1, "fetch", self._use_device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def _use_device(self) -> None:
        """Make the card the current one of a new thread, which would else take a context on card 0."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def resize(self, capacity: int) -> None:
        if capacity == self._capacity:
            return
        self._capacity, self._resident = capacity, set()
        moving = max((weight.nbytes for weight in self._weights), default=0) + 2 * self.ahead
        room = capacity if capacity >= self.total_bytes else capacity - moving
        share, owed = max(0, room) / max(1, self.total_bytes), 0.0
        for weight in self._weights:
            owed += weight.nbytes * share
            if weight.nbytes <= min(owed + 1, room):
                self._resident.add(weight)
                owed, room = owed - weight.nbytes, room - weight.nbytes
        self._make_room(0, needed_before=-1)

    @contextlib.contextmanager
    def one_pass(self, train: bool) -> Iterator[None]:
        """Follow a pass, and expect the next of its kind to use the weights in the same order."""
        self.tiers.check_unchanged()
        self._order, self._place, self._used, self._routed = self._orders[train], 0, [], {}
        self._fetch_ahead()
        yield
        self._orders[train] = _Order(self._used)
        self.tiers.check_unchanged()

    def get(self, weight: Weight, experts: Experts) -> Tensor:
        if self._used[-1:] != [weight]:
            self._used.append(weight)
        if (place := self._order.next_use(weight, self._place)) < len(self._order.uses):
            self._place = int(place)
        if weight.has_experts:
            self._routed[_layer_of(weight)] = experts
        if weight not in self._held:
            self._make_room(weight.nbytes, needed_before=-1)
        held = self._ask(weight, experts)
        self._fetch_ahead(weight)
        held.wait()
        return held.tensor

    def rows(self, weight: Weight, numbers: Tensor) -> Tensor:
        """Look up embeddings without fetching their table, which must be one piece of a file."""
        read = self._copier.submit(self.tiers.rows, weight.pieces[0], numbers.cpu())
        return read.result().to(self.device, weight.dtype)

    def _fetch_ahead(self, in_use: Weight | None = None) -> None:
        ahead = 0
        for place in range(self._place, min(len(self._order.uses), self._place + _MOST_AHEAD)):
            weight = self._order.uses[place]
            is_there = weight in self._resident and weight in self._held
            # Which experts are needed is known only once their layer has routed this pass's tokens.
            if weight is in_use or (weight.has_experts and _layer_of(weight) not in self._routed):
                continue
            if ahead >= self.ahead or not (
                weight in self._held or self._make_room(weight.nbytes, place, in_use)
            ):
                return
            self._ask(weight, self._routed.get(_layer_of(weight)))
            ahead += 0 if is_there else weight.nbytes

    def _make_room(self, size: int, needed_before: int, in_use: Weight | None = None) -> bool:
        """Evict the weights that are needed last. Return False, and evict none, if one is needed too soon."""
        excess, victims = self._held_bytes + size - self._capacity, []
        if excess <= 0:
            return True
        next_uses = {
            one: self._order.next_use(one, self._place)
            for one in self._held
            if one is not in_use and one not in self._resident
        }
        for weight in sorted(next_uses, key=next_uses.__getitem__, reverse=True):
            if excess > 0 and next_uses[weight] > needed_before:
                victims.append(weight)
                excess -= weight.nbytes
        if excess > 0 and needed_before >= 0:
            return False
        for weight in victims:
            self._held_bytes -= weight.nbytes
            self._held.pop(weight).wait()
        return True

    def _ask(self, weight: Weight, experts: Experts) -> _Held:
        """Start to fetch what is missing of a weight, for which there is room."""
        if weight not in self._held:
            self._held[weight] = _Held(torch.empty(weight.shape, dtype=weight.dtype, device=self.device))
            self._held_bytes += weight.nbytes
        held = self._held[weight]
        if len(held.asked) < len(weight.chunks) and (
            missing := [chunk for chunk in weight.chunks_of(experts) if chunk not in held.asked]
        ):
            held.asked.update(missing)
            # The allocator may hand out memory that kernels which are still queued will read.
            is_free = torch.cuda.current_stream(self.device).record_event() if self._stream else None
            held.arriving.append(self._copier.submit(self._copy, held.tensor, missing, is_free))
        return held

    def _copy(self, tensor: Tensor, chunks: list[Piece], is_free: "torch.cuda.Event | None") -> None:
        if not (self._stream and is_free):
            return self.tiers.fill(tensor, chunks)
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(is_free)
            self.tiers.fill(tensor, chunks)
        return self._stream.synchronize()


def _layer_of(weight: Weight) -> str:
    return weight.name.rpartition(".")[0]
