"""The planner: take a snapshot, ask the scheduler, commit its answer."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import scheduler
from fleet import lifecycle
from fleet.cluster import intervals, reservations, to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView, once_per_view
from fleet.core import notify, sql
from fleet.core.locking import exclusive
from fleet.jobs.kind import JobKind
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import HOLDING
from fleet.lifecycle import edits
from fleet.planning import elastic, snapshots
from fleet.planning.pending_reasons import PendingReasons
from fleet.planning.shared_base.attaching import Attacher
from fleet.planning.shared_base.grouping import Group
from gpufleet.states import JobState

# So that nobody waits long for the lock.
STARTS_AT_ONCE = 8
_Placements = Mapping[scheduler.JobId, dict[str, Any]]
_Groups = Mapping[scheduler.JobId, Group]
_Parts = list[tuple[NodeView, scheduler.Allocation]]


class Planner:
    def __init__(self) -> None:
        self._waits, self._scheduler = PendingReasons(), scheduler.Planner()
        self.rest = 0.0
        """How many times its length to pause after the last pass. Little, while jobs wait only for us."""

    def run_once(self) -> None:
        now_s, fleet = time.time(), load_fleet()
        kinds, invalid = snapshots.shared().catch_up()
        for job_id, problem in invalid.items():
            lifecycle.refuse(job_id, problem)
        present = kinds.union(*map(_kinds_on, fleet))
        if any([kind.before_planning() for kind in present]):  # noqa: C419 (each must run)
            snapshots.shared().catch_up()
        short = elastic.short_of_nodes(fleet)
        if not (kinds or short):
            return
        seen = snapshots.shared().last_event
        snapshot, groups = snapshots.shared().take(fleet, now_s, caught_up=True)
        plan = self._scheduler.plan(snapshot, now_s, self._waits.to_explain(snapshot, now_s))
        self.rest = 1 if plan.more else 7 if intervals.is_large() else 3
        out_of_date = _commit(plan, snapshot, groups, now_s, seen)
        self._waits.store(snapshot, groups, plan)
        if plan.starts:
            notify.reforecast.set()
        if out_of_date:
            time.sleep(0.1)
        # One at a time, and only while the snapshot is still true.
        grew = not plan.starts and any(elastic.offer_replacement(one, snapshot, plan, now_s) for one in short)
        if plan.more or out_of_date or grew:
            notify.replan.set()


@once_per_view
def _kinds_on(view: NodeView) -> set[JobKind]:
    return {launch.job.handler for launch in view.launches}


def _commit(
    plan: scheduler.Plan, snapshot: scheduler.Snapshot, groups: _Groups, now_s: float, seen: int
) -> bool:
    """Carry out a plan that knew the events up to `seen`. Return whether part of it no longer held."""
    simulated = to_scheduler.simulated_cards(snapshot.nodes) if plan.starts else frozenset()
    placed = {one.job_id: to_scheduler.placement_of(one.explanation, simulated) for one in plan.starts}
    placements = {job_id: placement.model_dump() for job_id, placement in placed.items()}
    alone = [start for start in plan.starts if start.job_id not in groups]
    held = True
    for at in range(0, len(alone), STARTS_AT_ONCE):
        with exclusive():
            if edits.any_since(seen):
                return True
            held &= _start(alone[at : at + STARTS_AT_ONCE], placements, now_s)
    # Groups go last, as they may take room that the plan left free.
    if groups:
        held &= _attach(plan, snapshot, groups, placements, now_s, seen)
    if plan.preemptions:
        with exclusive():
            for preemption in plan.preemptions:
                if Job.objects.filter(pk=preemption.for_id, state=JobState.QUEUED).exists():
                    lifecycle.preempt(int(preemption.victim_id), preemption.reason)
    return not held


def _views(starts: list[scheduler.Start], *names: str) -> dict[str, NodeView]:
    wanted = {*names, *(allocation.node for start in starts for allocation in start.allocations)}
    return {view.node.name: view for view in load_fleet(name=wanted, retired_at=None)}


def _parts(start: scheduler.Start, views: dict[str, NodeView]) -> _Parts:
    """Pair each of a start's allocations with its node. Empty if one has been retired."""
    known = all(allocation.node in views for allocation in start.allocations)
    return [(views[part.node], part) for part in start.allocations if known]


def _start(starts: list[scheduler.Start], placements: _Placements, now_s: float) -> bool:
    held, views = True, _views(starts)
    for start in starts:
        pk, parts = int(start.job_id), _parts(start, views)
        placed = lifecycle.Placed(pk, placements[pk], _quote(parts, now_s, pk))
        held &= bool(parts) and lifecycle.start(placed, parts)
    return held


def _attach(
    plan: scheduler.Plan,
    snapshot: scheduler.Snapshot,
    groups: _Groups,
    placements: _Placements,
    now_s: float,
    seen: int,
) -> bool:
    """Start the groups that the plan starts, and let the others join a base that is loaded."""
    starts = [start for start in plan.starts if start.job_id in groups]
    left = [job.id for job in snapshot.queued if job.id not in placements and not job.held]
    keys = {key for group in groups.values() for key in group.first.base_keys}
    loaded_on = sql.column(Launch, "node__name", state=HOLDING, base_key=keys)
    if not (starts or loaded_on):
        return True
    held, waiting_keys = True, {groups[pk].first.key if pk in groups else "" for pk in left}
    with exclusive():
        if edits.any_since(seen):
            return False
        views = _views(starts, *loaded_on)

        def attacher(group: Group, parts: _Parts) -> Attacher:
            return Attacher(views, bool(waiting_keys - {group.first.key}), partial(_quote, parts, now_s))

        for start in starts:
            group, parts, placement = groups[start.job_id], _parts(start, views), placements[start.job_id]
            held &= bool(parts) and attacher(group, parts).start(group, start.allocations[0], placement)
        for group in (groups[pk] for pk in left if pk in groups):
            attacher(group, []).join(group)
    return held


def _quote(parts: _Parts, now_s: float, job_id: int) -> scheduler.Estimate | None:
    """Estimate how long the job will run on these nodes' cards."""
    chosen = (reservations.cards_of(view).get(use.index) for view, part in parts for use in part.cards)
    return snapshots.shared().run_time(job_id, now_s, [card for card in chosen if card])
