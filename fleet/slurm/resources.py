"""What a batch script's tasks, CPUs, cards and memory come to on each of its nodes."""

import math
from dataclasses import dataclass, field
from typing import Any

from gpufleet.errors import UserError
from gpufleet.slurm.options import Options
from gpufleet.slurm.values import cards, count, refusal, size_mb
from gpufleet.units import exact_size

_GPU_OPTIONS = ("gres", "gpus-per-node", "gpus", "gpus-per-task")
OPTIONS = (
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu", "mincpus"),
    *("mem", "mem-per-cpu", "mem-per-gpu", *_GPU_OPTIONS),
)


@dataclass
class Shape:
    resources: dict[str, Any]
    slurm: dict[str, Any]
    variables: dict[str, str]
    remarks: list[str] = field(default_factory=list)


def shape_of(options: Options) -> Shape:
    asked = {name: found for name in _GPU_OPTIONS if (found := cards(options, name))}
    gpus_of = {name: number for name, (_, number) in asked.items()}
    nodes, tasks = _nodes_and_tasks(options, gpus_of)
    most_tasks, per_task = math.ceil(tasks / nodes), gpus_of.get("gpus-per-task", 0)
    gpus = max(_gpus_per_node(gpus_of, nodes), per_task * most_tasks)
    cpus = max(
        most_tasks * (count(options, "cpus-per-task") or 1),
        gpus * (count(options, "cpus-per-gpu") or 0),
        count(options, "mincpus") or 0,
    )
    ram_mb = (
        size_mb(options, "mem")
        or size_mb(options, "mem-per-cpu") * cpus
        or size_mb(options, "mem-per-gpu") * gpus
    )
    resources: dict[str, Any] = {
        "nodes": nodes,
        "gpus": gpus,
        "cpus": cpus,
        "ram": exact_size(ram_mb) if ram_mb else None,
    }
    if gpus and (types := {kind for kind, _ in asked.values() if kind}):
        resources["gpu_types"] = sorted(types)
    slurm = {"tasks": tasks, "cpus_per_task": count(options, "cpus-per-task") or cpus // most_tasks}
    shape = Shape(resources, slurm | {"gpus_per_task": per_task or None}, _variables(options, tasks))
    if gpus_of.get("gpus", 0) % nodes:
        shape.remarks.append(
            f"--gpus={options['gpus']}: every node of a job has as many, so each gets {gpus}."
        )
    for one in options.get("gres", "").split(","):
        kind = one.removeprefix("gres/").removeprefix("gres:").partition(":")[0]
        if kind in ("shard", "mps"):
            raise refusal("gres", one, "for a share of a card, give --set resources.vram=SIZE in its place")
        if kind.lower() == "gpu" != kind:
            raise refusal("gres", one, "write gpu in lower case")
        shape.remarks += [f"--gres={one:.60} has no effect: only cards are counted."] * (
            kind not in ("", "gpu", "none")
        )
    return shape


def _gpus_per_node(gpus_of: dict[str, int], nodes: int) -> int:
    return max(
        gpus_of.get("gres", 0), gpus_of.get("gpus-per-node", 0), math.ceil(gpus_of.get("gpus", 0) / nodes)
    )


def _nodes_and_tasks(options: Options, gpus_of: dict[str, int]) -> tuple[int, int]:
    nodes, tasks, per_node = (count(options, name) for name in ("nodes", "ntasks", "ntasks-per-node"))
    each = gpus_of.get("gres") or gpus_of.get("gpus-per-node")
    if not nodes and tasks and per_node:
        nodes = math.ceil(tasks / per_node)
    elif not nodes:
        nodes = math.ceil(gpus_of["gpus"] / each) if each and gpus_of.get("gpus") else 1
    if tasks and per_node and tasks > nodes * per_node:
        raise UserError(
            f"--ntasks={tasks} is more than {nodes} node{'s' * (nodes != 1)} of "
            f"--ntasks-per-node={per_node}; change one"
        )
    if tasks:
        return min(nodes, tasks), tasks
    if per_gpu := count(options, "ntasks-per-gpu"):
        per_node = per_gpu * _gpus_per_node(gpus_of, nodes)
    elif not per_node and gpus_of.get("gpus-per-task"):
        per_node = _gpus_per_node(gpus_of, nodes) // gpus_of["gpus-per-task"]
    return nodes, nodes * (per_node or 1)


def _variables(options: Options, tasks: int) -> dict[str, str]:
    """Return the variables that Slurm sets only if their options are given. Programs tell by that."""
    as_typed = ("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks-per-gpu", *_GPU_OPTIONS[1:])
    found = {name: options[name] for name in as_typed if name in options}
    for name, option in {
        "mem-per-node": "mem",
        "mem-per-cpu": "mem-per-cpu",
        "mem-per-gpu": "mem-per-gpu",
    }.items():
        found |= {name: str(mb)} if (mb := size_mb(options, option)) else {}
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        found |= {"ntasks": str(tasks), "nprocs": str(tasks)}
    return {f"SLURM_{name.upper().replace('-', '_')}": value for name, value in found.items()}
