"""The planner: take a snapshot, ask the scheduler, commit its answer."""

import time
from collections import defaultdict

import scheduler
from fleet import news
from fleet.inventory.models import Node
from fleet.inventory.overview import NodeView, load_fleet
from fleet.jobs import ledger, lifecycle
from fleet.jobs.models import Job
from fleet.jobs.planning import snapshots, terms
from fleet.locking import exclusive
from gpufleet.states import JobState, Reason

# Up to this many waiting jobs are explained anew in every pass. A longer queue is, every few seconds.
SHORT_QUEUE = 200
EXPLAIN_ALL_EVERY_S = 5.0
_Simulated = frozenset[tuple[str, int | None]]


class Planner:
    def __init__(self) -> None:
        self._told: dict[scheduler.JobId, tuple[float | None, scheduler.Explanation]] = {}
        self._explained_all_s = 0.0

    def run_once(self) -> None:
        if not Job.objects.filter(state=JobState.QUEUED).exists():
            news.reforecast.set()
            return
        now_s = time.time()
        snapshot = snapshots.shared().take(load_fleet(), now_s)
        plan = scheduler.plan(snapshot, now_s, self._to_explain(snapshot, now_s))
        simulated = terms.simulated_cards(snapshot.nodes)
        out_of_date = _commit(plan, simulated, now_s)
        self._store_waits(snapshot, plan, simulated)
        news.reforecast.set()
        if out_of_date:
            time.sleep(0.1)
        if plan.more or out_of_date:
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

    def _store_waits(self, snapshot: scheduler.Snapshot, plan: scheduler.Plan, simulated: _Simulated) -> None:
        """A reason is written only when it has changed, and once for all the jobs that share it."""
        queued_s = {job.id: job.queued_s for job in snapshot.queued}
        self._told = {pk: told for pk, told in self._told.items() if queued_s.get(pk) == told[0]}
        groups: dict[int, list[scheduler.Wait]] = defaultdict(list)
        for wait in plan.waits:
            if self._told.get(wait.job_id) != (queued_s[wait.job_id], wait.explanation):
                groups[id(wait.explanation)].append(wait)
        if not groups:
            return
        with exclusive():
            for waits in groups.values():
                placement = terms.placement_of(waits[0].explanation, simulated).model_dump()
                ids = [wait.job_id for wait in waits]
                for at in range(0, len(ids), 500):
                    Job.objects.filter(pk__in=ids[at : at + 500], state=JobState.QUEUED).update(
                        wait=placement
                    )
                news.changed("jobs", *(f"job.{pk}" for pk in ids[:SHORT_QUEUE]))
        for waits in groups.values():
            self._told |= {wait.job_id: (queued_s[wait.job_id], wait.explanation) for wait in waits}


def _commit(plan: scheduler.Plan, simulated: _Simulated, now_s: float) -> bool:
    """True if part of the plan no longer held, and was left out."""
    if not plan.starts and not plan.preemptions:
        return False
    out_of_date = False
    names = {allocation.node for start in plan.starts for allocation in start.allocations}
    with exclusive():
        views = {
            view.node.name: view for view in load_fleet(Node.objects.filter(name__in=names, retired_at=None))
        }
        for start in plan.starts:
            if any(allocation.node not in views for allocation in start.allocations):
                out_of_date = True
                continue
            parts = [(views[allocation.node], allocation) for allocation in start.allocations]
            quote = _quote(int(start.job_id), parts, now_s)
            placement = terms.placement_of(start.explanation, simulated).model_dump()
            out_of_date |= not lifecycle.start(int(start.job_id), parts, placement, quote)
        for preemption in plan.preemptions:
            if Job.objects.filter(pk=preemption.for_id, state=JobState.QUEUED).exists():
                lifecycle.stop(int(preemption.victim_id), Reason.PREEMPTED, preemption.reason)
    return out_of_date


def _quote(
    job_id: int, parts: list[tuple[NodeView, scheduler.Allocation]], now_s: float
) -> scheduler.Estimate | None:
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
