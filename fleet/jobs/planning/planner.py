"""The planner: take a snapshot, ask the scheduler, commit its answer."""

import time
from collections.abc import Mapping

import scheduler
from fleet import news, rows
from fleet.inventory.loading import load_fleet
from fleet.inventory.models import Node
from fleet.inventory.overview import NodeView
from fleet.jobs import elastic, estimates, ledger, lifecycle
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import HOLDING
from fleet.jobs.planning import snapshots, terms
from fleet.jobs.planning.boarding import Boarding
from fleet.jobs.planning.sharing import Group
from fleet.jobs.planning.waits import Waits
from fleet.locking import exclusive
from gpufleet.states import JobState

_Groups = Mapping[scheduler.JobId, Group]
_Parts = list[tuple[NodeView, scheduler.Allocation]]


class Planner:
    def __init__(self) -> None:
        self._waits = Waits()

    def run_once(self) -> None:
        asking = estimates.are_open()
        if not (asking or rows.exists(Job, state=JobState.QUEUED) or elastic.may_be_short()):
            return
        now_s = time.time()
        fleet = load_fleet()
        if asking:
            estimates.hand_out(fleet)
        snapshot, groups = snapshots.shared().take(fleet, now_s)
        plan = scheduler.plan(snapshot, now_s, self._waits.to_explain(snapshot, now_s))
        out_of_date = _commit(plan, snapshot, groups, now_s)
        self._waits.store(snapshot, groups, plan)
        if plan.starts:
            news.reforecast.set()
        if out_of_date:
            time.sleep(0.1)
        # One at a time, and only while the snapshot is still true.
        grew = not plan.starts and any(
            elastic.offer_replacement(one, snapshot, plan, now_s) for one in elastic.short_of_nodes(fleet)
        )
        if plan.more or out_of_date or grew:
            news.replan.set()


def _commit(plan: scheduler.Plan, snapshot: scheduler.Snapshot, groups: _Groups, now_s: float) -> bool:
    """True if part of the plan no longer held, and was left out."""
    started = {start.job_id for start in plan.starts}
    left = [job.id for job in (snapshot.queued if groups else ()) if job.id not in started and not job.held]
    keys = {group.first.key for group in groups.values()}
    with_carriers = rows.column(Launch, "node", state=HOLDING, base_key=keys)
    if not (plan.starts or plan.preemptions or with_carriers):
        return False
    simulated = terms.simulated_cards(snapshot.nodes)
    out_of_date = False
    names = {allocation.node for start in plan.starts for allocation in start.allocations}
    names.update(rows.column(Node, "name", pk=with_carriers))
    with exclusive():
        views = {view.node.name: view for view in load_fleet(name=names, retired_at=None)}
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
