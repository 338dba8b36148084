"""The planner: take a snapshot, ask the scheduler, commit its answer."""

import time
from collections import defaultdict
from collections.abc import Mapping

from django.db.models import Q

import scheduler
from fleet import news
from fleet.inventory.models import Node
from fleet.inventory.overview import NodeView, load_fleet
from fleet.jobs import elastic, estimates, ledger, lifecycle
from fleet.jobs.models import Job, Launch
from fleet.jobs.planning import snapshots, terms
from fleet.jobs.planning.boarding import Boarding
from fleet.jobs.planning.sharing import Group
from fleet.locking import exclusive
from gpufleet.states import JobState

# Up to this many waiting jobs are explained anew in every pass. A longer queue is, every few seconds.
SHORT_QUEUE = 200
EXPLAIN_ALL_EVERY_S = 5.0
_Groups = Mapping[scheduler.JobId, Group]
_Parts = list[tuple[NodeView, scheduler.Allocation]]
_Simulated = frozenset[tuple[str, int | None]]


class Planner:
    def __init__(self) -> None:
        self._told: dict[scheduler.JobId, tuple[object, scheduler.Explanation]] = {}
        self._explained_all_s = 0.0

    def run_once(self) -> None:
        short = elastic.short_of_nodes()
        if not (short or Job.objects.filter(state=JobState.QUEUED).exists() or estimates.are_open()):
            return
        now_s = time.time()
        fleet = load_fleet()
        estimates.hand_out(fleet)
        snapshot, groups = snapshots.shared().take(fleet, now_s)
        plan = scheduler.plan(snapshot, now_s, self._to_explain(snapshot, now_s))
        simulated = terms.simulated_cards(snapshot.nodes)
        out_of_date = _commit(plan, snapshot, groups, simulated, now_s)
        self._store_waits(snapshot, groups, plan, simulated)
        if plan.starts:
            news.reforecast.set()
        if out_of_date:
            time.sleep(0.1)
        # One at a time, and only while the snapshot is still true.
        grew = not plan.starts and any(elastic.offer_replacement(one, snapshot, plan, now_s) for one in short)
        if plan.more or out_of_date or grew:
            news.replan.set()

    def _to_explain(self, snapshot: scheduler.Snapshot, now_s: float) -> list[scheduler.JobId] | None:
        new = [job.id for job in snapshot.queued if job.id not in self._told]
        if (
            len(snapshot.queued) > SHORT_QUEUE >= len(new)
            and now_s < self._explained_all_s + EXPLAIN_ALL_EVERY_S
        ):
            return new
        self._explained_all_s = now_s
        return None

    def _store_waits(
        self, snapshot: scheduler.Snapshot, shared: _Groups, plan: scheduler.Plan, simulated: _Simulated
    ) -> None:
        """A reason is written only when it has changed, and once for all the jobs that share it."""
        jobs_of = {
            job.id: tuple(shared[job.id].riders) if job.id in shared else (job.id,) for job in snapshot.queued
        }
        stamps = {job.id: (job.queued_s, jobs_of[job.id]) for job in snapshot.queued}
        self._told = {pk: told for pk, told in self._told.items() if stamps.get(pk) == told[0]}
        groups: dict[int, list[scheduler.Wait]] = defaultdict(list)
        for wait in plan.waits:
            if self._told.get(wait.job_id) != (stamps[wait.job_id], wait.explanation):
                groups[id(wait.explanation)].append(wait)
        if not groups:
            return
        with exclusive():
            for waits in groups.values():
                placement = terms.placement_of(waits[0].explanation, simulated).model_dump()
                ids = [pk for wait in waits for pk in jobs_of[wait.job_id]]
                for at in range(0, len(ids), 500):
                    Job.objects.filter(pk__in=ids[at : at + 500], state=JobState.QUEUED).update(
                        wait=placement
                    )
                news.changed("jobs", *(f"job.{pk}" for pk in ids[:SHORT_QUEUE]))
        for waits in groups.values():
            self._told |= {wait.job_id: (stamps[wait.job_id], wait.explanation) for wait in waits}


def _commit(
    plan: scheduler.Plan, snapshot: scheduler.Snapshot, groups: _Groups, simulated: _Simulated, now_s: float
) -> bool:
    """True if part of the plan no longer held, and was left out."""
    started = {start.job_id for start in plan.starts}
    left = [job.id for job in snapshot.queued if job.id not in started and not job.held]
    carriers = Launch.objects.holding().filter(base_key__in={group.first.key for group in groups.values()})
    if not (plan.starts or plan.preemptions or (groups and carriers.exists())):
        return False
    out_of_date = False
    names = {allocation.node for start in plan.starts for allocation in start.allocations}
    with exclusive():
        nodes = Node.objects.filter(Q(name__in=names) | Q(pk__in=carriers.values("node")), retired_at=None)
        views = {view.node.name: view for view in load_fleet(nodes)}
        waiting_keys = {groups[pk].first.key if pk in groups else "" for pk in left}

        def boarding(group: Group, parts: _Parts) -> Boarding:
            return Boarding(
                views, bool(waiting_keys - {group.first.key}), lambda pk: _quote(pk, parts, now_s)
            )

        # Groups go last, as they may take room that the plan left free.
        for start in sorted(plan.starts, key=lambda start: start.job_id in groups):
            if any(allocation.node not in views for allocation in start.allocations):
                out_of_date = True
                continue
            job_id, parts = int(start.job_id), [(views[part.node], part) for part in start.allocations]
            placement = terms.placement_of(start.explanation, simulated).model_dump()
            if group := groups.get(job_id):
                out_of_date |= not boarding(group, parts).start(group, start.allocations[0], placement)
            else:
                placed = lifecycle.Placed(job_id, placement, _quote(job_id, parts, now_s))
                out_of_date |= not lifecycle.start(placed, parts)
        for group in (groups[pk] for pk in left if pk in groups):
            boarding(group, []).join(group)
        for preemption in plan.preemptions:
            if Job.objects.filter(pk=preemption.for_id, state=JobState.QUEUED).exists():
                lifecycle.preempt(int(preemption.victim_id), preemption.reason)
    return out_of_date


def _quote(job_id: int, parts: _Parts, now_s: float) -> scheduler.Estimate | None:
    """How long the job is expected to run on these cards."""
    work = snapshots.shared().work_of(job_id)
    if work is None:
        return None
    chosen = (ledger.cards_of(view).get(use.index) for view, part in parts for use in part.cards)
    cards = [card for card in chosen if card]
    return snapshots.shared().experience.remaining(
        work,
        now_s,
        simulated=any(card.gpu.simulated for card in cards),
        speed=min((card.speed for card in cards), default=None),
    )
