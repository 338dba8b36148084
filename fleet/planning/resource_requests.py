"""Turning a job's `resources`, or their absence, into a request to the scheduler."""

import random
import time
from dataclasses import dataclass, field, replace
from functools import lru_cache

import scheduler
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView
from fleet.core import sql
from fleet.inventory.models import Node
from fleet.jobs.kind import Sized
from fleet.jobs.models import Job, Upload
from fleet.planning import snapshots
from gpufleet.resources_spec import Resources
from gpufleet.units import MIB, show_size

SAMPLED = 24
_Nodes = tuple[scheduler.Node, ...]


@dataclass(frozen=True)
class Hardware:
    fleet: list[NodeView]
    nodes: _Nodes
    _misfits: dict[scheduler.Request, scheduler.Misfit | None] = field(default_factory=dict)

    @classmethod
    def of(cls, fleet: list[NodeView]) -> "Hardware":
        return cls(fleet, to_scheduler.nodes_of(fleet))

    @staticmethod
    def sample() -> "Hardware":
        """Return a few nodes, as of this minute. What fits them fits the fleet, which is slow to read."""
        return _sample_in(int(time.monotonic() // 60))

    def misfit(self, request: scheduler.Request) -> scheduler.Misfit | None:
        if request not in self._misfits:
            self._misfits[request] = scheduler.check_fit(request, self.nodes)
        return self._misfits[request]


@lru_cache(maxsize=1)
def _sample_in(minute: int) -> Hardware:
    every = sql.column(Node, "pk", retired_at=None)
    return Hardware.of(load_fleet(pk=random.sample(every, min(len(every), SAMPLED))))


def as_asked(job: Job, nodes: _Nodes) -> Sized:
    """Build the request that a job's spec asks for, with `vram: auto` taken from earlier runs."""
    spec = job.parsed
    asked = spec.resources or Resources()
    names = {node.name.lower(): node.name for node in nodes} if asked.node or asked.exclude else {}
    request = scheduler.Request(
        nodes=asked.nodes,
        gpus=asked.gpus,
        vram_mb=None if asked.vram == "auto" else asked.vram,
        cpus=asked.cpus,
        ram_mb=asked.ram or 0,
        gpu_types=tuple(asked.gpu_types),
        labels={**asked.labels, **to_scheduler.needs_of(job)},
        node=asked.node and names.get(asked.node.lower(), asked.node),
        exclude=tuple(sorted({names.get(name.lower(), name) for name in asked.exclude})),
        files=scheduler.Files(disk_mb=_uploads_mb(job)),
    )
    if asked.vram != "auto" or job.handler.sizes_itself:
        return Sized(request)
    learned = learned_memory(job, request, nodes)
    if learned is None or learned.vram_mb is None:
        note = "vram: auto has no earlier peak to go by, so this run takes whole cards and is measured."
        return Sized(request, [note])
    vram_mb = min(learned.vram_mb, scheduler.largest_vram_mb(request, nodes) or learned.vram_mb)
    note = f"vram: auto chose {show_size(vram_mb)}: {learned.basis}."
    return Sized(replace(request, vram_mb=vram_mb), [note])


def learned_memory(job: Job, request: scheduler.Request, nodes: _Nodes) -> scheduler.MemorySuggestion | None:
    history = snapshots.shared().history
    history.catch_up()
    simulated = to_scheduler.runs_simulated(request, to_scheduler.real_card_types(nodes))
    return history.memory(to_scheduler.work_of(job, to_scheduler.write_request(request)), simulated)


def _uploads_mb(job: Job) -> int:
    """Return twice the size of the job's uploads, as code is unpacked and a data set is tokenised."""
    if not (digests := list(job.parsed.uploads)):
        return 0
    return 2 * sum(Upload.objects.filter(pk__in=digests).values_list("size_bytes", flat=True)) // MIB
