"""The planner: take a snapshot, ask the scheduler, commit its answer."""

import threading
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import scheduler
from fleet import lifecycle
from fleet.cluster import intervals, lending, reservations, to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView, once_per_view
from fleet.core import notify, sql
from fleet.core.locking import exclusive
from fleet.jobs.kind import JobKind
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import HOLDING
from fleet.lifecycle import bookings, edits
from fleet.lifecycle.lending import note_owners_work
from fleet.planning import elastic, node_tests, snapshots
from fleet.planning.pending_reasons import PendingReasons
from fleet.planning.shared_base.attaching import Attacher
from fleet.planning.shared_base.grouping import Group
from gpufleet.states import JobState

# So that nobody waits long for the lock.
STARTS_AT_ONCE = 8
# A pass comes at least this often, so only what is due sooner needs an alarm.
SOON_S = 5
_Placements = Mapping[scheduler.JobId, dict[str, Any]]
_Groups = Mapping[scheduler.JobId, Group]
_Parts = list[tuple[NodeView, scheduler.Allocation]]


class Planner:
    def __init__(self) -> None:
        self._waits, self._scheduler = PendingReasons(), scheduler.Planner()
        self._alarm_s = self._repacked_s = 0.0
        self.rest = 0.0
        """How many times its length to pause after the last pass. Little, while jobs wait only for us."""

    def run_once(self) -> None:
        now_s, fleet = time.time(), load_fleet()
        if note_owners_work(fleet):
            fleet = load_fleet()
        kinds, invalid = snapshots.shared().catch_up()
        for job_id, problem in invalid.items():
            lifecycle.refuse(job_id, problem)
        present = kinds.union(*map(_kinds_on, fleet))
        if any([kind.before_planning() for kind in present]):  # noqa: C419 (each must run)
            snapshots.shared().catch_up()
        tests_wait = {}
        if any(kind.tests_nodes for kind in kinds):
            tests_wait, fleet = node_tests.start_those_due(fleet, now_s), load_fleet()
            snapshots.shared().catch_up()
        short = elastic.short_of_nodes(fleet)
        if not (kinds or short or any(view.launches and lending.is_borrowed(view.node) for view in fleet)):
            return
        seen = snapshots.shared().last_event
        snapshot, groups = snapshots.shared().take(fleet, now_s, caught_up=True)
        snapshot = node_tests.explained(snapshot, tests_wait)
        plan = self._scheduler.plan(snapshot, now_s, self._waits.to_explain(snapshot, now_s))
        self.rest = 1 if plan.more else 7 if intervals.is_large() else 3
        out_of_date = _commit(plan, snapshot, groups, now_s, seen)
        self._waits.store(snapshot, groups, plan)
        _keep_bookings(plan.bookings, now_s, seen)
        if plan.bookings and not plan.starts and abs(now_s - self._repacked_s) > scheduler.REPACK_EVERY_S:
            self._repack(snapshot, plan, now_s, seen)
        if plan.next_s is not None and plan.next_s < now_s + SOON_S:
            self._wake_at(plan.next_s)
        if plan.starts:
            notify.reforecast.set()
        if out_of_date:
            time.sleep(0.1)
        # One at a time, and only while the snapshot is still true.
        grew = not plan.starts and any(elastic.offer_replacement(one, snapshot, plan, now_s) for one in short)
        if plan.more or out_of_date or grew:
            notify.replan.set()

    def _repack(self, snapshot: scheduler.Snapshot, plan: scheduler.Plan, now_s: float, seen: int) -> None:
        """Move bookings onto fewer cards, if jobs wait."""
        if any(not job.held for job in snapshot.queued):
            self._repacked_s, obstacles = now_s, {one.booking.job.id: one.obstacle for one in plan.bookings}
            moved = scheduler.repacked(snapshot, now_s)
            _keep_bookings(
                [scheduler.BookingState(one, obstacles[one.job.id]) for one in moved], now_s, seen, True
            )

    def _wake_at(self, at_s: float) -> None:
        if at_s != self._alarm_s:
            self._alarm_s, alarm = at_s, threading.Timer(at_s - time.time(), notify.replan.set)
            alarm.daemon = True
            alarm.start()


def _keep_bookings(
    states: Iterable[scheduler.BookingState], now_s: float, seen: int, is_repacked: bool = False
) -> None:
    """Store what has changed in the bookings, and end those whose time has passed."""
    queued = snapshots.shared().booked()
    rows = (
        sql.values(Job, "pk", "booking", "paused", pk=list(queued), state=JobState.QUEUED) if queued else []
    )
    planned = {state.booking.job.id: state for state in states}
    changed = []
    for pk, stored, paused in rows:
        if queued[pk].end_s <= now_s:
            bookings.lapse(pk)
        elif paused and stored:
            bookings.give_up_place(pk)
        elif pk in planned and (new := bookings.as_stored(stored, planned[pk])) != stored:
            changed.append((pk, stored, new))
    if changed:
        with exclusive():
            for change in () if edits.any_since(seen) else changed:
                bookings.update(*change, is_repacked)
            notify.changed(plan=True)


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
    for eviction in plan.evictions:
        lifecycle.evict(int(eviction.job_id), eviction.reason, eviction.node)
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
            others_wait = bool(waiting_keys - {group.first.key})
            return Attacher(views, others_wait, partial(_quote, parts, now_s), snapshot)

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
