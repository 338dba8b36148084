"""The `pack` simulation: jobs arrive in order and never leave."""

from collections.abc import Sequence

from ..cluster import Cluster
from ..model import Allocation, Job, Node, Settings, Snapshot
from .traces import CARD_PARTS, TraceJob

# The job mix is read again once this share of new requests has joined it.
_STALE = 0.05


def add_to_job_mix(cluster: Cluster, job: Job) -> None:
    """Add a job to the recent requests. The mix is rebuilt only now and then, to keep long traces quick."""
    cluster.recent.append(job.request)
    if len(cluster.recent) % min(int(len(cluster.recent) * _STALE) + 1, 100) == 0:
        cluster.placer.reset_job_mix()


def pack(nodes: Sequence[Node], jobs: Sequence[TraceJob], policy: str) -> list[tuple[Allocation, ...]]:
    """Place the jobs in order and return each one's allocations, empty if it was turned away."""
    cluster = Cluster(Snapshot(tuple(nodes), settings=Settings(policy=policy)), 0)
    places = []
    for number, traced in enumerate(jobs):
        job = Job(number, traced.work.request)
        add_to_job_mix(cluster, job)
        choice = cluster.placer.choose(cluster.matcher(cluster.constraints(job)), cluster.capacity.room)
        places.append(choice.allocations() if choice else ())
        if choice:
            cluster.capacity.room[:, choice.columns] -= choice.charges
    return places


def allocated_share(nodes: Sequence[Node], places: Sequence[tuple[Allocation, ...]]) -> float:
    """Return the share of all the fleet's cards that is allocated."""
    parts = sum(use.reserved_mb for place in places for held in place for use in held.cards)
    return parts / CARD_PARTS / max(sum(len(node.cards) for node in nodes), 1)
