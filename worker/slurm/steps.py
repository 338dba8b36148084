"""What one `srun` asks for, and sharing the job's CPUs and cards among those that run at once."""

import math
import threading
from dataclasses import dataclass

from gpufleet.errors import UserError
from gpufleet.slurm import values
from gpufleet.slurm.options import Options
from worker.slurm.job import Job


@dataclass(frozen=True)
class Request:
    tasks: list[int]
    """How many on each of its nodes."""
    named: list[int]
    """The job's nodes that it must have."""
    allowed: list[int]
    cpus_per_task: int
    is_exact: bool
    """Whether it takes only its tasks' CPUs. Otherwise it takes its nodes whole, as in Slurm."""
    gpus_per_node: int | None
    gpus_per_task: int
    overlaps: bool


@dataclass(frozen=True)
class Share:
    node: int
    tasks: int
    cpus: int
    cards: list[int] | None


def request_of(job: Job, options: Options, hosts: list[str]) -> Request:
    """Work out a step from its options. What they leave open is as for the whole job."""

    def nodes_in(option: str) -> list[int]:
        listed = values.hosts(options.get(option, ""))
        if unknown := [one for one in listed if one not in (*job.nodes, *hosts)]:
            raise values.refusal(option, unknown[0], f"is not among the job's nodes, {', '.join(job.nodes)}")
        return list(dict.fromkeys((job.nodes if one in job.nodes else hosts).index(one) for one in listed))

    first = int(relative) if (relative := options.get("relative", "")).isdecimal() else 0
    named, allowed = (
        nodes_in("nodelist"),
        sorted(set(range(first, len(job.nodes))) - set(nodes_in("exclude"))),
    )
    nodes, tasks, per_node = (values.count(options, name) for name in ("nodes", "ntasks", "ntasks-per-node"))
    nodes = max(nodes or 0, len(named)) or (
        math.ceil(tasks / per_node) if tasks and per_node else len(allowed)
    )
    has_count = "SLURM_NTASKS" in job.slurm["variables"] or job.slurm["gpus_per_task"]
    tasks = tasks or (per_node and per_node * nodes) or (sum(job.tasks) if has_count else nodes)
    if not 0 < (nodes := min(nodes, tasks)) <= len(allowed):
        raise UserError(f"it asks for {nodes} nodes, and can have {len(allowed)}; raise the job's --nodes")
    spread = values.spread(tasks, nodes)
    cpus = values.count(options, "cpus-per-task") or max(
        1, min(job.slurm["cpus_per_task"], job.cpus // spread[0])
    )
    if spread[0] * cpus > job.cpus and "overcommit" not in options:
        raise UserError(
            f"it needs {spread[0] * cpus} CPUs on a node, and the job has {job.cpus}; raise --ntasks"
        )
    per_node_gpus, per_task_gpus = _cards(job, options, nodes)
    if max(per_node_gpus or 0, per_task_gpus * spread[0]) > job.gpus:
        raise UserError(f"it needs more than the job's {job.gpus} card(s) on a node; ask for more in #SBATCH")
    is_exact = bool(options.keys() & {"exact", "exclusive", "cpus-per-task"}) and "whole" not in options
    return Request(
        spread, named[:nodes], allowed, cpus, is_exact, per_node_gpus, per_task_gpus, "overlap" in options
    )


def _cards(job: Job, options: Options, nodes: int) -> tuple[int | None, int]:
    asked = {name: values.cards(options, name) for name in ("gres", "gpus-per-node", "gpus", "gpus-per-task")}
    counts = {name: found[1] for name, found in asked.items() if found}
    if options.get("gres") == "none":
        return 0, 0
    if not counts:
        return None, job.slurm["gpus_per_task"]
    if "gpus-per-task" in counts:
        return None, counts["gpus-per-task"]
    return max(math.ceil(count / nodes) if name == "gpus" else count for name, count in counts.items()), 0


class Allocation:
    """The job's free CPUs and cards, by node."""

    def __init__(self, job: Job) -> None:
        self._job, self._steps, self._changed = job, 0, threading.Condition()
        self._cpus = [job.cpus for _ in job.nodes]
        self._cards = [set(range(job.gpus)) for _ in job.nodes]

    def take(self, request: Request) -> tuple[int, list[Share]]:
        """Wait for room. Return the step's number, and its share of each of its nodes."""
        with self._changed:
            shares = self._changed.wait_for(lambda: self._fit(request))
            for share in () if request.overlaps else shares:
                self._cpus[share.node] -= share.cpus
                self._cards[share.node] -= set(share.cards or ())
            self._steps += 1
            return self._steps - 1, shares

    def give_back(self, request: Request, shares: list[Share]) -> None:
        with self._changed:
            for share in () if request.overlaps else shares:
                self._cpus[share.node] += share.cpus
                self._cards[share.node] |= set(share.cards or ())
            self._changed.notify_all()

    def _fit(self, request: Request) -> list[Share]:
        others = [node for node in request.allowed if node not in request.named]
        roomy = [node for node in others if self._share(request, node, request.tasks[0])]
        chosen = sorted([*request.named, *roomy][: len(request.tasks)])
        shares = [
            self._share(request, node, tasks) for node, tasks in zip(chosen, request.tasks, strict=False)
        ]
        fitting = [share for share in shares if share]
        return fitting if len(fitting) == len(request.tasks) else []

    def _share(self, request: Request, node: int, tasks: int) -> Share | None:
        job = self._job
        cpus = min(tasks * request.cpus_per_task, job.cpus) if request.is_exact else job.cpus
        gpus = tasks * request.gpus_per_task or request.gpus_per_node
        free = list(range(job.gpus)) if request.overlaps else sorted(self._cards[node])
        if len(free) < (gpus or 0) or (self._cpus[node] < cpus and not request.overlaps):
            return None
        return Share(node, tasks, cpus, None if gpus is None else free[:gpus])
