"""Project quotas: what each project holds, and whether a job may add to it."""

from collections.abc import Mapping

from .explain.format import count, size
from .matching import card_fit, part_of_card
from .model import Job, JobId, Quota, Request, Running
from .node_arrays import NodeArrays

_TOLERANCE = 1e-9
_CARDS, _CPUS, _RAM, _JOBS = range(4)
Held = tuple[float, float, float, float]


class QuotaUsage:
    """Cards, CPUs, RAM and jobs held by the projects that have a quota, during one pass."""

    def __init__(self, fleet: NodeArrays, quotas: Mapping[str, Quota], runs: Mapping[JobId, Running]) -> None:
        self._fleet, self.quotas = fleet, quotas
        self._held = {project: [0.0] * 4 for project in quotas}
        self._needs: dict[Request, Held] = {}
        self._refusals: dict[tuple[str, Request], tuple[str, bool]] = {}
        self._kept_for: dict[str, JobId] = {}
        if quotas:
            # Sorted, since the rounding of a sum depends on its order.
            for job_id in sorted(job_id for job_id, run in runs.items() if run.job.project in quotas):
                self.add(runs[job_id])

    def add(self, run: Running) -> None:
        held = self._held.get(run.job.project)
        if held is None:
            return
        self._refusals.clear()
        held[_JOBS] += 1
        for part in run.allocations:
            held[_CPUS] += part.cpus
            held[_RAM] += part.ram_mb
            for use in part.cards:
                held[_CARDS] += 1 if use.whole else self._part(part.node, use.index, use.reserved_mb)

    def reserve(self, job: Job) -> None:
        """Count a job that room is being kept or made for, so that its quota is there when the room is."""
        if held := self._held.get(job.project):
            self._refusals.clear()
            held[:] = [have + need for have, need in zip(held, self._need(job.request), strict=True)]

    def refusal(self, job: Job, overdue: bool) -> str:
        """Say why the quota stops this job now, or "". The first overdue job it stops goes next."""
        if job.project in self._kept_for:
            first = self._kept_for[job.project]
            return f"Job {first} has waited long for the quota of project {job.project}, and goes first."
        key = (job.project, job.request)
        if key not in self._refusals:
            self._refusals[key] = self._check(*key)
        refusal, passing = self._refusals[key]
        if passing and overdue:
            self._kept_for[job.project] = job.id
        return refusal

    def most_part(self, job: Job) -> float:
        """Return the largest part of each of its cards that the job may take."""
        limit, cards = self.quotas[job.project].gpus, job.request.gpus * job.request.nodes
        if limit is None or not cards:
            return 1.0
        return min(1.0, (limit - self._held[job.project][_CARDS]) / cards + _TOLERANCE)

    def _check(self, project: str, request: Request) -> tuple[str, bool]:
        """Return the refusal, and whether it will lift once the project's jobs end."""
        quota = self.quotas[project]
        limits = (quota.gpus, quota.cpus, quota.ram_mb, quota.jobs)
        over = [
            (at, limit, held, need)
            for at, (limit, held, need) in enumerate(
                zip(limits, self._held[project], self._need(request), strict=True)
            )
            if limit is not None and need and held + need > limit + _TOLERANCE
        ]
        for at, limit, _, need in over:
            if need > limit + _TOLERANCE:
                allowed = f"the quota of project {project} is {_amount(at, limit)}"
                return f"It needs {_amount(at, need)}, but {allowed}; an admin can raise it.", False
        if not over:
            return "", False
        at, limit, held, need = over[0]
        left = f"{_amount(at, max(limit - held, 0))} left of its quota of {_amount(at, limit)}"
        if at == _JOBS:
            return f"Project {project} is at its quota of {_amount(at, limit)} at once.", True
        return f"Project {project} has {left}, and this job needs {_amount(at, need)}.", True

    def _need(self, request: Request) -> Held:
        if request not in self._needs:
            part = min(part_of_card(card_fit(request, kind)[0], kind) for kind in self._fleet.kinds)
            nodes = request.nodes
            self._needs[request] = (
                nodes * request.gpus * part,
                nodes * request.cpus,
                nodes * request.ram_mb,
                1,
            )
        return self._needs[request]

    def _part(self, node: str, index: int, reserved_mb: int) -> float:
        column = self._fleet.column.get(node)
        at = None if column is None else self._fleet.position(column, index)
        return 1.0 if at is None else min(1.0, reserved_mb / max(float(self._fleet.usable[at, column]), 1))


def _amount(resource: int, amount: float) -> str:
    return (
        f"{size(amount)} of RAM" if resource == _RAM else count(amount, ("card", "CPU", "", "job")[resource])
    )
