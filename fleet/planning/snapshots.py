"""Building the scheduler's snapshot."""

import threading
from dataclasses import replace
from functools import cache

from django.conf import settings

import scheduler
from fleet.cluster import fair_share, lending, limits, to_scheduler
from fleet.cluster.node_state import CardView, NodeView
from fleet.jobs.kind import JobKind
from fleet.jobs.models.projects import DEFAULT
from fleet.planning.queued_jobs import Queued
from fleet.planning.run_history import RunHistory
from fleet.planning.running_jobs import Running
from fleet.planning.shared_base import grouping
from fleet.planning.shared_base.grouping import Group


class Snapshots:
    """Keeps the queue and the running jobs between snapshots. Safe to share between threads."""

    def __init__(self) -> None:
        self.history = RunHistory()
        self._lock = threading.Lock()
        self._queued = Queued(self.history)
        self._running = Running(self.history)

    def catch_up(self) -> tuple[set[JobKind], dict[int, str]]:
        """Read the queue's changes. Return the kinds of job in it, and the jobs that are invalid."""
        with self._lock:
            self._queued.catch_up()
            return {known.handler for known in self._queued.known.values()}, dict(self._queued.invalid)

    @property
    def last_event(self) -> int:
        """Return the id of the latest event that the queue has caught up with."""
        return self._queued.cursor.position or 0

    def take(
        self,
        fleet: list[NodeView],
        now_s: float,
        re_estimate: int = 0,
        caught_up: bool = False,
        project: str = DEFAULT,
    ) -> tuple[scheduler.Snapshot, dict[scheduler.JobId, Group]]:
        """Take a snapshot. Up to `re_estimate` queued jobs, and as many running, get a newer estimate.

        Of jobs that will share a base, only the first is in the snapshot; its group has them all.
        `project` is that of a job which the caller is going to add.
        """
        nodes = to_scheduler.nodes_of(fleet)
        self.history.catch_up()
        with self._lock:
            if not caught_up:
                self._queued.catch_up()
            running = self._running.jobs(fleet, now_s, re_estimate)
            held = {run.job.id for run in running}
            waiting = [job for job in self._queued.jobs(nodes, now_s, re_estimate) if job.id not in held]
            members = {pk: known.member for pk, known in self._queued.known.items() if known.member}
            recent, bookings = tuple(self._queued.recent.values()), self._queued.bookings(now_s)
        queued, groups = grouping.gather(waiting, members, nodes) if members else (waiting, {})
        snapshot = replace(
            _without_queue(fleet, running, now_s, project),
            queued=tuple(queued),
            usage=fair_share.current(running, now_s),
            recent=recent,
            bookings=bookings,
        )
        return snapshot, groups

    def of_running(self, fleet: list[NodeView], now_s: float, project: str) -> scheduler.Snapshot:
        """Take a snapshot without the queue and the bookings, which is quick enough for under the lock."""
        with self._lock:
            running = self._running.jobs(fleet, now_s, 0)
        return _without_queue(fleet, running, now_s, project)

    def booked(self) -> dict[int, scheduler.Booking]:
        """Return the queued bookings, also those that are paused."""
        with self._lock:
            return {pk: known.booking for pk, known in self._queued.known.items() if known.booking}

    def run_time(self, job_id: int, now_s: float, cards: list[CardView]) -> scheduler.Estimate | None:
        """Estimate how long a queued job would run on these cards."""
        if not (known := self._queued.known.get(job_id)):
            return None
        simulated = any(card.gpu.simulated for card in cards)
        speed = min((card.speed for card in cards), default=None)
        return self.history.remaining(known.work, now_s, simulated, speed=speed, kind=known.handler)


@cache
def shared() -> Snapshots:
    return Snapshots()


def _without_queue(
    fleet: list[NodeView], running: tuple[scheduler.Running, ...], now_s: float, project: str
) -> scheduler.Snapshot:
    """Describe the nodes, their jobs and the limits. `project` need not be stored yet."""
    known = limits.load()
    return scheduler.Snapshot(
        nodes=to_scheduler.nodes_of(fleet),
        running=running,
        quotas=known.by_project,
        user_quotas=known.by_user,
        draws_on=known.draws_on | {project: known.holder_of(project)},
        loans=lending.loans_of(fleet, now_s),
        settings=scheduler.Settings(policy=settings.POLICY),
    )
