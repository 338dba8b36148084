"""Turning a job's `resources`, or their absence, into a request to the scheduler."""

import re
from dataclasses import replace

import scheduler
from fleet.jobs.models import Job
from fleet.jobs.planning import snapshots, terms
from gpufleet.spec import AdapterSpec, Resources
from gpufleet.units import show_size

_Nodes = tuple[scheduler.Node, ...]
ADAPTER_CPUS = (4, 2, 1)


def request_for(job: Job, nodes: _Nodes, working: _Nodes) -> tuple[scheduler.Request, list[str]]:
    """The request, and notes on whatever was chosen for the user. `working` are the enrolled nodes."""
    spec = job.parsed
    if spec.adapter and spec.resources is None:
        return _for_adapter(spec.adapter, working)
    asked = spec.resources or Resources()
    request = scheduler.Request(
        nodes=asked.nodes,
        gpus=asked.gpus,
        vram_mb=None if asked.vram == "auto" else asked.vram,
        cpus=asked.cpus,
        ram_mb=asked.ram or 0,
        gpu_types=tuple(asked.gpu_types),
        labels={**asked.labels, **(terms.TRAINER_LABEL if spec.adapter else {})},
        node=next(
            (node.name for node in nodes if node.name.lower() == (asked.node or "").lower()), asked.node
        ),
    )
    if asked.vram != "auto":
        return request, []
    learned = learned_memory(job, request, nodes)
    if learned is None or learned.vram_mb is None:
        return request, [
            "vram: auto has no earlier peak to go by, so this run takes whole cards and is measured."
        ]
    vram_mb = min(learned.vram_mb, scheduler.largest_vram_mb(request, nodes) or learned.vram_mb)
    return replace(request, vram_mb=vram_mb), [f"vram: auto chose {show_size(vram_mb)}: {learned.basis}."]


def learned_memory(job: Job, request: scheduler.Request, nodes: _Nodes) -> scheduler.MemorySuggestion | None:
    experience = snapshots.shared().experience
    experience.catch_up()
    simulated = snapshots.runs_simulated(request, snapshots.real_card_types(nodes))
    return experience.memory(terms.work_of(job, terms.write_request(request)), simulated)


def _for_adapter(adapter: AdapterSpec, nodes: _Nodes) -> tuple[scheduler.Request, list[str]]:
    trainers = [node for node in nodes if terms.TRAINER_LABEL.items() <= node.labels.items()]
    request = scheduler.Request(labels=terms.TRAINER_LABEL)
    note = "No resources were given, and no node that can train has a card, so it runs on the CPU."
    if any(node.cards for node in trainers):
        sizes_known = any(card.total_mb for node in trainers for card in node.cards)
        least_mb = least_vram_mb(adapter) if sizes_known else None
        request = replace(request, gpus=1, vram_mb=least_mb, exclusive=least_mb is not None)
        size = (
            f" of at least {show_size(least_mb)}, going by the size in the model's name" if least_mb else ""
        )
        note = f"No resources were given, so it takes a whole card{size}."
    choices = [replace(request, cpus=cpus) for cpus in ADAPTER_CPUS if cpus <= 2 or not request.gpus]
    return next((one for one in choices if not scheduler.check_fit(one, nodes)), choices[-1]), [note]


def least_vram_mb(adapter: AdapterSpec) -> int | None:
    """The 16-bit weights plus a fifth and the CUDA runtime, if the name gives a size such as 135M or 8x7B."""
    name = adapter.base_model.rstrip("/").rpartition("/")[2]
    match = re.search(
        r"(?<![a-z0-9.])(?:([0-9]{1,3})x)?([0-9]{1,4}(?:\.[0-9]+)?)([mb])(?![a-z0-9])", name.lower()
    )
    if not match:
        return None
    millions = int(match[1] or 1) * float(match[2]) * (1000 if match[3] == "b" else 1)
    return round(millions * 1e6 * 2 * 1.2 / 2**20) + 1024
