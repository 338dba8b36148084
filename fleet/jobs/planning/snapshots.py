"""Building the scheduler's snapshot. Jobs are read once and remembered, so a long queue stays cheap."""

import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from uuid import UUID

from django.conf import settings
from django.db.models import TextField
from django.db.models.functions import Cast

import scheduler
from fleet.accounts.models import User
from fleet.inventory.overview import NodeView
from fleet.jobs import progress
from fleet.jobs.models import Attempt, Job, Launch, Project
from fleet.jobs.planning import caps, sharing, terms, usage
from fleet.jobs.planning.experience import Experience
from fleet.jobs.planning.sharing import Group, Rider
from gpufleet.states import JobState

JOB_MIX = 300
# The forecaster renews running jobs' estimates. Without it, they are reused for this long.
FRESH_S = 60.0


@dataclass
class _Known:
    stamp: object
    work: scheduler.Work
    job: scheduler.Job
    avoid: dict[str, float]
    rider: Rider | None
    paused: bool
    sweep_id: int | None
    estimated_after: int = -1


class Snapshots:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self.experience = Experience()
        self._lock = threading.Lock()
        self._queued: dict[int, _Known] = {}
        self._remaining: dict[int, tuple[float, scheduler.Estimate | None]] = {}
        self._recent: dict[int, scheduler.Request] = {}

    def take(
        self, fleet: list[NodeView], now_s: float, re_estimate: int = 0
    ) -> tuple[scheduler.Snapshot, dict[scheduler.JobId, Group]]:
        """New jobs always get an estimate; up to `re_estimate` others get a newer one.

        Of adapter jobs that will share a base, only the first is in the snapshot; its group has them all.
        """
        nodes = terms.nodes_of(fleet)
        self.experience.catch_up()
        with self._lock:
            running = self._running(fleet, now_s, bool(re_estimate))
            held = {run.job.id for run in running}
            waiting = [job for job in self._queue(nodes, now_s, re_estimate) if job.id not in held]
            riders = {pk: known.rider for pk, known in self._queued.items() if known.rider}
            recent = self._job_mix()
        queued, groups = sharing.gather(waiting, riders, nodes)
        snapshot = scheduler.Snapshot(
            nodes=nodes,
            running=running,
            queued=tuple(queued),
            usage=usage.current(running, now_s),
            quotas=_quotas(),
            recent=recent,
            settings=scheduler.Settings(policy=settings.POLICY),
        )
        return snapshot, groups

    def work_of(self, job_id: int) -> scheduler.Work | None:
        known = self._queued.get(job_id)
        return known.work if known else None

    def _queue(
        self, nodes: tuple[scheduler.Node, ...], now_s: float, re_estimate: int
    ) -> list[scheduler.Job]:
        rows = Job.objects.filter(state=JobState.QUEUED)
        # Whatever else changes a queued job also moves queued_at. Parsing 10,000 dates would be slow.
        stamps = {
            pk: rest
            for pk, *rest in rows.values_list("pk", Cast("queued_at", TextField()), "priority", "paused")
        }
        self._queued = {pk: known for pk, known in self._queued.items() if stamps.get(pk) == known.stamp}
        new = rows.select_related("owner").defer("wait", "forecast", "quote")
        for pk, job in new.in_bulk(list(stamps.keys() - self._queued.keys())).items():
            work = terms.work_of(job)
            self._queued[pk] = _Known(
                stamps[pk], work, terms.job_of(job, work), job.avoid, Rider.of(job), job.paused, job.sweep_id
            )
        self._estimate(nodes, now_s, re_estimate)
        parents: dict[int, list[int]] = defaultdict(list)
        links = Job.parents.through.objects.filter(from_job__state=JobState.QUEUED)
        for child, parent in links.exclude(to_job__state=JobState.SUCCEEDED).values_list(
            "from_job", "to_job"
        ):
            parents[child].append(parent)
        admins = set(User.objects.filter(is_superuser=True).values_list("username", flat=True))
        jobs = {
            pk: _as_of(known, sorted(parents.get(pk, ())), admins, now_s)
            for pk, known in self._queued.items()
        }
        sweep_of = {pk: known.sweep_id for pk, known in self._queued.items() if known.sweep_id}
        return list(caps.applied(jobs, sweep_of, nodes).values())

    def _estimate(self, nodes: tuple[scheduler.Node, ...], now_s: float, re_estimate: int) -> None:
        ended = self.experience.ended
        stale = [known for known in self._queued.values() if known.estimated_after != ended]
        stale.sort(key=lambda known: known.estimated_after)
        types = real_card_types(nodes)
        alike: dict[scheduler.Work, scheduler.Estimate | None] = {}
        for known in stale:
            work = known.work
            if work not in alike:
                if known.estimated_after >= 0 and (re_estimate := re_estimate - 1) < 0:
                    break
                alike[work] = self.experience.remaining(work, now_s, runs_simulated(work.request, types))
            known.job, known.estimated_after = replace(known.job, estimate=alike[work]), ended

    def _running(self, fleet: list[NodeView], now_s: float, refresh: bool) -> tuple[scheduler.Running, ...]:
        parts: dict[Attempt, list[tuple[NodeView, Launch]]] = defaultdict(list)
        for view in fleet:
            carried = {launch.carrier_id for launch in view.launches}
            for launch in view.launches:
                if launch.pk not in carried:
                    parts[launch.attempt].append((view, launch))
        self._remaining = {a.pk: self._remaining[a.pk] for a in parts if a.pk in self._remaining}
        running: list[scheduler.Running] = []
        aboard: dict[UUID, list[scheduler.Running]] = defaultdict(list)
        for attempt, launches in parts.items():
            work = terms.work_of(attempt.job, attempt.request)
            job, first = terms.job_of(attempt.job, work), launches[0][1]
            if attempt.state != JobState.RUNNING or first.base_key:
                # Its job has moved on, but a silent node may still be running it, or a carrier ending.
                job = replace(job, id=-attempt.pk, preemptible=False)
            run = scheduler.Running(
                job=job,
                allocations=tuple(terms.allocation_of(view, launch) for view, launch in launches),
                started_s=(attempt.started_at or attempt.placed_at).timestamp(),
                stopping=all(launch.stop_reason and view.node.online for view, launch in launches),
                remaining=self._left(attempt, work, now_s, refresh),
            )
            (aboard[first.carrier_id] if first.carrier_id else running).append(run)
        carriers = {
            launch.pk: (view, launch) for view in fleet for launch in view.launches if launch.base_key
        }
        for pk, riders in aboard.items():
            running += _charged_once(riders, terms.allocation_of(*carriers[pk])) if pk in carriers else riders
        return tuple(running)

    def _left(
        self, attempt: Attempt, work: scheduler.Work, now_s: float, refresh: bool
    ) -> scheduler.Estimate | None:
        if refresh or now_s > self._remaining.get(attempt.pk, (0, None))[0] + FRESH_S:
            elapsed_s = max(0, now_s - attempt.started_at.timestamp()) if attempt.started_at else 0
            reported = progress.of(attempt, now_s)
            # History is in the time of a job that is alone. Live progress is in its own.
            sharers = 1 if reported and reported.per_s else attempt.sharers
            left = self.experience.remaining(
                work, now_s, attempt.simulated, elapsed_s / sharers, attempt.speed, reported
            )
            self._remaining[attempt.pk] = (now_s, sharing.stretched(left, sharers))
        made_s, left = self._remaining[attempt.pk]
        age_s = now_s - made_s
        return left and replace(left, p50_s=max(1, left.p50_s - age_s), p90_s=max(1, left.p90_s - age_s))

    def _job_mix(self) -> tuple[scheduler.Request, ...]:
        new = Job.objects.filter(pk__gt=max(self._recent, default=0)).order_by("-pk")[:JOB_MIX]
        self._recent |= {pk: terms.read_request(request) for pk, request in new.values_list("pk", "request")}
        self._recent = dict(sorted(self._recent.items())[-JOB_MIX:])
        return tuple(self._recent.values())


@cache
def shared() -> Snapshots:
    return Snapshots()


def _charged_once(riders: list[scheduler.Running], held: scheduler.Allocation) -> list[scheduler.Running]:
    """The carrier's room goes with the rider that should end last. The others hold a job slot each."""
    last = max(
        riders, key=lambda run: (not run.stopping, run.remaining.p50_s if run.remaining else 0, run.job.id)
    )
    nothing = scheduler.Request(cpus=0)
    return [
        replace(run, allocations=(held,))
        if run is last
        else replace(run, job=replace(run.job, request=nothing, preemptible=False))
        for run in riders
    ]


def _as_of(known: _Known, parents: list[int], admins: set[str], now_s: float) -> scheduler.Job:
    job = known.job
    if known.paused:
        return replace(job, held="It is paused, and waits to be resumed.")
    admin = job.user in admins or known.work.command == terms.HOLD
    if not (parents or known.avoid or job.admin != admin):
        return job
    return replace(
        job,
        admin=admin,
        avoid=frozenset(name for name, until_s in known.avoid.items() if until_s > now_s),
        held=waits_for(parents),
        after=tuple(parents),
    )


def waits_for(parents: list[int]) -> str:
    return f"It waits for job {', '.join(map(str, parents))} to succeed." if parents else ""


def real_card_types(nodes: tuple[scheduler.Node, ...]) -> frozenset[tuple[str, str]]:
    """The node and type of each card that is in service and not simulated."""
    return frozenset(
        (node.name, card.type)
        for node in nodes
        if not node.unavailable
        for card in node.cards
        if not card.simulated
    )


@lru_cache(maxsize=1024)
def runs_simulated(request: scheduler.Request, real: frozenset[tuple[str, str]]) -> bool:
    """Whether only pretend cards could take it. Their runs and those of real cards are learned from apart."""
    return bool(request.gpus) and not any(
        request.node in (None, node) and scheduler.type_matches(card_type, request.gpu_types)
        for node, card_type in real
    )


def _quotas() -> dict[str, scheduler.Quota]:
    limited = Project.objects.exclude(max_gpus=None, max_cpus=None, max_ram_mb=None, max_jobs=None)
    return {p.name: scheduler.Quota(p.max_gpus, p.max_cpus, p.max_ram_mb, p.max_jobs) for p in limited}
