"""Building the scheduler's snapshot."""

import threading
from functools import cache

from django.conf import settings

import scheduler
from fleet.cluster import fair_share, to_scheduler
from fleet.cluster.node_state import NodeView
from fleet.core import sql
from fleet.jobs.models import Project
from fleet.planning.queued_jobs import Queued
from fleet.planning.run_history import RunHistory
from fleet.planning.running_jobs import Running
from fleet.planning.shared_base import grouping
from fleet.planning.shared_base.grouping import Group


class Snapshots:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self.history = RunHistory()
        self._lock = threading.Lock()
        self._queued = Queued(self.history)
        self._running = Running(self.history)

    def take(
        self, fleet: list[NodeView], now_s: float, re_estimate: int = 0
    ) -> tuple[scheduler.Snapshot, dict[scheduler.JobId, Group]]:
        """New jobs always get an estimate; up to `re_estimate` queued and as many running get a newer one.

        Of adapter jobs that will share a base, only the first is in the snapshot; its group has them all.
        """
        nodes = to_scheduler.nodes_of(fleet)
        self.history.catch_up()
        with self._lock:
            running = self._running.jobs(fleet, now_s, re_estimate)
            held = {run.job.id for run in running}
            waiting = [job for job in self._queued.jobs(nodes, now_s, re_estimate) if job.id not in held]
            members = {pk: known.member for pk, known in self._queued.known.items() if known.member}
            recent = tuple(self._queued.recent.values())
        queued, groups = grouping.gather(waiting, members, nodes) if members else (waiting, {})
        snapshot = scheduler.Snapshot(
            nodes=nodes,
            running=running,
            queued=tuple(queued),
            usage=fair_share.current(running, now_s),
            quotas=_quotas(),
            recent=recent,
            settings=scheduler.Settings(policy=settings.POLICY),
        )
        return snapshot, groups

    def work_of(self, job_id: int) -> scheduler.Work | None:
        known = self._queued.known.get(job_id)
        return known.work if known else None


@cache
def shared() -> Snapshots:
    return Snapshots()


def _quotas() -> dict[str, scheduler.Quota]:
    projects = sql.values(Project, "name", "max_gpus", "max_cpus", "max_ram_mb", "max_jobs")
    return {name: scheduler.Quota(*most) for name, *most in projects if most != [None] * len(most)}
