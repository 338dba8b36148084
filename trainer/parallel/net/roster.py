"""Which ranks the next group is made of. The coordinator holds its lock around every call."""

import time
from dataclasses import dataclass, field

from .watch import PATIENCE, Hang


@dataclass(frozen=True)
class Lineup:
    members: list[int] = field(default_factory=list)
    lead_idles: bool = False
    """Rank 0 holds the checkpoints and the output, so it stays in the group when it is given no work."""

    @property
    def workers(self) -> list[int]:
        return self.members[self.lead_idles :]


class Roster:
    def __init__(self, per_node: int, hung: dict[int, Hang], timeout_s: float) -> None:
        self._per_node, self._hung = per_node, hung
        self.ready: set[int] = set()
        self.gone: list[int] = []
        """The nodes that were lost or released. None of them returns."""
        self.released: list[int] = []
        self.benched: set[int] = set()
        self._rest_s, self._rests_until_s = PATIENCE * timeout_s, 0.0

    @property
    def lead_rests(self) -> bool:
        return time.monotonic() < self._rests_until_s

    def node_of(self, rank: int) -> int:
        return rank // self._per_node

    def ranks_of(self, node: int) -> range:
        return range(node * self._per_node, (node + 1) * self._per_node)

    def nodes(self) -> list[int]:
        """List the nodes that are in the job, with all their ranks ready."""
        nodes = sorted({self.node_of(rank) for rank in self.ready} - set(self.gone))
        return [node for node in nodes if self.ready.issuperset(self.ranks_of(node))]

    def present(self) -> list[int]:
        return [rank for node in self.nodes() for rank in self.ranks_of(node)]

    def able(self) -> list[int]:
        """List the ranks that could be given work. Rank 0 is among them until it has been interrupted."""
        others = [rank for rank in self.present() if rank and rank not in self._hung]
        return others if self.lead_rests else [0, *others]

    def hung_nodes(self) -> list[int]:
        return [node for node in self.nodes() if node and all(r in self._hung for r in self.ranks_of(node))]

    def rest_lead(self) -> None:
        """Give rank 0 no work for a while after it hung, and for twice as long each further time."""
        self._rests_until_s = time.monotonic() + self._rest_s
        self._rest_s *= 2

    def lineup(self) -> Lineup:
        able = self.able()
        workers = [rank for rank in able if rank not in self.benched] or able or [0]
        return Lineup(sorted({0, *workers}), 0 not in workers)
