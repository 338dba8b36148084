"""How much of a node's card room the usual jobs could still use.

The idea is Weng et al.'s fragmentation gradient descent (USENIX ATC 2023): put a job where it lowers this
figure least. Here the job mix is learned from recent requests, and CPUs and RAM limit it by degrees.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .matching import card_fit, part_of_card
from .model import NO_FILES, Request
from .node_arrays import CPU, RAM, SLOTS, Floats, Ints, NodeArrays, millis

_MOST_CLASSES = 64


class JobMix:
    """The commonest requests for cards, each with its share of all of them."""

    def __init__(self, fleet: NodeArrays, requests: Iterable[Request]) -> None:
        self.fleet = fleet
        counts = Counter(request for request in requests if request.gpus and request.node is None)
        # Before anything is known, keep whole cards and whole nodes open.
        counts.update([Request(gpus=1), Request(gpus=fleet.width)])
        classes = counts.most_common(_MOST_CLASSES)
        requests = [request for request, _ in classes]
        self._weight = np.array([times * request.nodes for request, times in classes], dtype=float)
        self._gpus = np.array([[request.gpus] for request in requests], dtype=float)
        self._cpu = np.array([[max(millis(request.cpus), 1)] for request in requests], dtype=float)
        self._ram_mb = np.array([[max(request.ram_mb, 1)] for request in requests], dtype=float)
        self._labelled = np.array([fleet.labelled(request.labels) for request in requests])
        shapes: dict[Request, int] = {}
        self._shape = np.array([shapes.setdefault(_card_shape(request), len(shapes)) for request in requests])
        terms = [[card_fit(shape, kind) for kind in fleet.kinds] for shape in shapes]
        self._share_mb = np.array([[share_mb for share_mb, _ in row] for row in terms])
        self._may_go_whole = np.array([[whole for _, whole in row] for row in terms])
        parts = [
            [part_of_card(mb, kind) for mb, kind in zip(row, fleet.kinds, strict=True)]
            for row in self._share_mb
        ]
        self._size = np.array(parts).min(axis=1)[self._shape, None] * self._gpus
        self._weight /= self._weight.sum()

    def useful_cards(self, room: Floats, at: Ints) -> Floats:
        """Return, for each column of `room`, the free cards that a job drawn from the mix could use."""
        fleet = self.fleet
        kind, free_mb, idle = fleet.kind[:, at], room[fleet.free], room[fleet.vacancy] >= 0
        fitting = (free_mb >= self._share_mb[:, kind]) | (idle & self._may_go_whole[:, kind])
        cards = np.einsum("scn,cn->sn", fitting, fleet.free_parts(room, at))[self._shape]
        jobs = np.minimum(np.minimum(room[CPU] / self._cpu, room[RAM] / self._ram_mb), room[SLOTS])
        fits = (fitting.sum(axis=1)[self._shape] >= self._gpus) & (jobs >= 1) & self._labelled[:, at]
        # Cards that the node's CPUs and RAM could not keep busy with such jobs count half.
        supported = np.minimum(cards, jobs * self._size)
        return np.asarray(self._weight @ (fits * (supported + cards)) / 2)


def _card_shape(request: Request) -> Request:
    """Reduce a request to the fields that decide which cards suit it."""
    return replace(request, nodes=1, gpus=min(request.gpus, 2), cpus=0, ram_mb=0, labels={}, files=NO_FILES)
