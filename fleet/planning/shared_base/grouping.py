"""Which adapter jobs can share a base model, and what they need together.

The scheduler sees a group as its first job, asking for the whole group's memory.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import scheduler
from fleet.cluster import to_scheduler
from fleet.jobs.sharing import Sharing

MAX_MEMBERS = 32
ESTIMATING = "A node is estimating its memory."


@dataclass(frozen=True)
class Group:
    members: Mapping[int, Sharing]
    """By job, the first one first."""
    fusing_mb: int
    """What more it could use, to put all its batches through at once."""

    @property
    def first(self) -> Sharing:
        return next(iter(self.members.values()))


def memory_mb(request: scheduler.Request) -> int:
    """Return the memory that a request reserves: 0 for a whole card, or for the CPU with no RAM given."""
    return (0 if request.exclusive else request.vram_mb or 0) if request.gpus else request.ram_mb


def fits_beside(joining: Sharing, attached: Sequence[Sharing], room_mb: int) -> bool:
    """Tell whether one more job fits, by the bare estimates: it may use the base launch's margin."""
    known = [member for member in (joining, *attached) if member.memory and member.memory.total_mb]
    if len(known) <= len(attached):
        return False
    shared_mb = max(member.shared_mb for member in known)
    return shared_mb + sum(member.state_mb(0) for member in (joining, *attached)) <= room_mb


def gather(
    queued: Sequence[scheduler.Job], members: Mapping[int, Sharing], nodes: tuple[scheduler.Node, ...]
) -> tuple[list[scheduler.Job], dict[scheduler.JobId, Group]]:
    """Return the queue with each group folded into its first job, and the groups by that job."""
    folded: list[scheduler.Job] = []
    groups: dict[scheduler.JobId, Group] = {}
    alike: dict[object, list[scheduler.Job]] = defaultdict(list)
    older = [one for one in nodes if to_scheduler.CURRENT_TRAINER not in one.labels and not one.unavailable]
    for job in queued:
        if job.id in members and not job.held:
            member = members[int(job.id)]
            # A group goes where its first job may, so they part if that could be to an older worker.
            version = any(_suits_but_for_its_age(node, job) for node in older) and member.trainer_version
            alike[member.key, job.avoid, version].append(job)
        else:
            folded.append(job)
    for jobs in alike.values():
        jobs.sort(key=lambda job: job.id)
        able = tuple(_able(jobs[0], nodes))
        if able and any(_awaits_estimate(job, members[int(job.id)], len(jobs), len(able)) for job in jobs):
            folded += [replace(job, held=ESTIMATING) for job in jobs]
            continue
        most_mb = to_scheduler.largest_mb(jobs[0].request, able) if len(jobs) > 1 else 0
        while jobs:
            first, group = _next_group(jobs, members, most_mb)
            folded.append(first)
            groups[int(first.id)] = group
            jobs = jobs[len(group.members) :]
    return folded, groups


def _suits_but_for_its_age(node: scheduler.Node, job: scheduler.Job) -> bool:
    labels = {**node.labels, to_scheduler.CURRENT_TRAINER: scheduler.HAS}
    return job.request.node in (None, node.name) and job.request.labels.items() <= labels.items()


def can_be_estimated(job: scheduler.Job, nodes: tuple[scheduler.Node, ...]) -> bool:
    """Tell whether a node in service could estimate the job's memory."""
    return any(_able(job, nodes))


def _able(job: scheduler.Job, nodes: tuple[scheduler.Node, ...]) -> Iterator[scheduler.Node]:
    open_nodes = (node for node in nodes if job.admin or node.open_to is None or job.user in node.open_to)
    needs = {to_scheduler.TRAINER, *({to_scheduler.CURRENT_TRAINER} & job.request.labels.keys())}
    able = (node for node in open_nodes if not node.unavailable and needs <= node.labels.keys())
    return (node.able_to_run(job.request) for node in able)


def _awaits_estimate(job: scheduler.Job, member: Sharing, alike: int, able_nodes: int) -> bool:
    """Tell whether a job must wait for an estimate that could change its place or its reservation."""
    if member.memory:
        return False
    if member.automatic:
        return bool(job.request.gpus) or able_nodes > 1
    return alike > 1 and bool(job.request.gpus or job.request.ram_mb)


def _next_group(
    jobs: Sequence[scheduler.Job], members: Mapping[int, Sharing], most_mb: int
) -> tuple[scheduler.Job, Group]:
    """Group as many of `jobs` as the largest card could hold. Return the job that stands for them too."""
    count = 1
    while count < min(len(jobs), MAX_MEMBERS) and _needs_mb(jobs[: count + 1], members)[0] <= most_mb:
        count += 1
    first, chosen = jobs[0], {int(job.id): members[int(job.id)] for job in jobs[:count]}
    least_mb, fusing_mb = _needs_mb(jobs[:count], members)
    if count > 1:
        request = first.request
        if least_mb:
            is_whole = bool(request.gpus) and not memory_mb(request)
            request = replace(to_scheduler.with_memory(request, least_mb), exclusive=is_whole)
        limits = [job.time_limit_s for job in jobs[:count] if job.time_limit_s]
        first = replace(
            first,
            request=request,
            size_pending=any(job.size_pending for job in jobs[:count]),
            estimate=stretched(first.estimate, count),
            time_limit_s=max(limits) if len(limits) == count else None,
        )
    return first, Group(chosen, fusing_mb)


def _needs_mb(jobs: Sequence[scheduler.Job], members: Mapping[int, Sharing]) -> tuple[int, int]:
    """Return the least memory for these jobs on one base, and how much more fusing their batches takes."""
    largest, *others = sorted(jobs, key=lambda job: -memory_mb(job.request))
    asked_mb, rest = memory_mb(largest.request), [members[int(job.id)] for job in others]
    added_mb = sum(member.state_mb(asked_mb) for member in rest)
    least_mb = asked_mb + max(0, added_mb - members[int(largest.id)].spare_mb)
    if not asked_mb:  # A whole card: it must be one that all its attached launches fit on.
        own = members[int(largest.id)].memory
        own_mb = own and (own.layout.memory_mb if own.layout else own.total_mb)
        return least_mb + (own_mb or 0) if largest.request.gpus else 0, 0
    fusing_mb, schedule = sum(member.activations_mb for member in rest), members[int(largest.id)].schedule
    if schedule == "fused":
        return least_mb + fusing_mb, 0
    return least_mb, fusing_mb if schedule == "auto" else 0


def stretched(estimate: scheduler.Estimate | None, sharers: int) -> scheduler.Estimate | None:
    """Scale an estimate by the number of adapters on one base, which take turns at the device."""
    if estimate is None or sharers == 1:
        return estimate
    basis = f"{estimate.basis}; {sharers} adapters share the time"
    return replace(estimate, p50_s=estimate.p50_s * sharers, p90_s=estimate.p90_s * sharers, basis=basis)
