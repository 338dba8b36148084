"""What happens because time has passed: silent nodes, leases, drains and holds."""

import logging
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial

from django.conf import settings
from django.db import InterfaceError, OperationalError
from django.utils import timezone

from fleet.core import sql
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.kind import KINDS, kind_named
from fleet.jobs.models import Attempt, Launch
from fleet.jobs.models.launches import LIVE
from fleet.lifecycle import jobs, launches, node_quarantine
from gpufleet.states import JobState, LaunchState, Reason
from gpufleet.units import show_duration

log = logging.getLogger(__name__)
# A longer gap between two checks means that the server or its database was away.
GAP_S = 5.0
# Beyond the lease and the grace: time for the supervisor to notice, and for SIGKILL to work.
MARGIN_S = 5.0
CLAIM_S = 30.0


class TimeoutWatch:
    """Applies the timeouts. It times a node's silence on its own clock, and only while it can hear.

    So neither the server's downtime nor a wrong clock on any host counts against a node.
    """

    def __init__(self) -> None:
        self._heard: dict[int, tuple[datetime | None, float]] = {}
        """For each node, the stamp of its last report, and when that was first seen here."""
        self._listening_since_s = 0.0
        self._checked_s = float("-inf")
        self._failures_seen: object = None

    def check(self) -> None:
        now_s, checked_s = time.monotonic(), self._checked_s
        self._checked_s = float("-inf")  # If this fails, the database is away, and no node can be heard.
        if now_s > checked_s + GAP_S:
            self._heard, self._listening_since_s = {}, now_s
        self.expire(timezone.now(), now_s)
        self._failures_seen = node_quarantine.review(self._failures_seen)
        self._checked_s = now_s

    def expire(self, now: datetime, now_s: float) -> None:
        nodes = sql.values(Node, "pk", "last_seen_at", "online", "drain_at", retired_at=None)
        steps: list[Callable[[], object]] = []
        for pk, seen_at, online, _ in nodes:
            if pk not in self._heard or self._heard[pk][0] != seen_at:
                self._heard[pk] = (seen_at, max(now_s, time.monotonic()))
            if online and now_s > self._heard[pk][1] + settings.OFFLINE_AFTER_S:
                steps.append(partial(_mark_offline, pk, seen_at))
        waited_for = {"state": LIVE, "abandoned": False}
        for launch in sql.select(Launch, node=[pk for pk, _, online, _ in nodes if not online], **waited_for):
            seen_at, since_s = self._heard[launch.node_id]
            steps.append(partial(_of_silent_node, launch, seen_at, now_s - since_s))
        drained = [pk for pk, _, _, drain_at in nodes if drain_at and drain_at <= now]
        for launch in sql.select(Launch, node=drained, base_key="", stop_reason="", **waited_for):
            steps.append(partial(_drain, launch))
        # The server applies the time limit of a job that runs nothing, as it may be extended.
        kinds = [name for name in KINDS if not kind_named(name).runs_code]
        for attempt in Attempt.objects.filter(state=JobState.RUNNING, job__kind__in=kinds):
            if attempt.started_at and attempt.deadline <= now:
                steps.append(partial(_expire, attempt, now))
        # A worker that reports but can't even make a launch's folder never claims it.
        patience_s = settings.OFFLINE_AFTER_S + CLAIM_S
        for launch in sql.select(Launch, state=LaunchState.PENDING):
            if min(now_s - self._listening_since_s, (now - launch.placed_at).total_seconds()) > patience_s:
                detail = f"{launch.node} did not take it up."
                steps.append(partial(launches.unassign, launch, Reason.NODE_FAULT, detail))
        for step in steps:
            try:
                step()
            except (OperationalError, InterfaceError):
                raise
            except Exception:
                log.exception("A deadline could not be applied; the others go on.")
                time.sleep(0.1)


def _of_silent_node(launch: Launch, seen_at: datetime | None, silent_s: float) -> None:
    """Give up a silent node's launch if it never started, its lease has run out, or training is over."""
    if launch.is_dispensable and launch.attempt.launches.get(rank=0).has_exited:
        launches.abandon(launch, f"{launch.node} is silent, and training is over.")
    # Silence is not death: without retries, a job stays with its node.
    lease_s = launch.lease_s or 0
    lapsed = 0 < lease_s < silent_s and silent_s > lease_s + launch.job.parsed.grace + MARGIN_S
    if not (lapsed or launch.state == LaunchState.PENDING):
        return
    with exclusive():
        node = Node.objects.get(pk=launch.node_id)
        if node.online or node.last_seen_at != seen_at:
            return
        unassigned = launches.unassign(launch, Reason.HANDED_BACK, f"{node} went offline before starting it.")
        if lapsed and not unassigned:
            lease = show_duration(lease_s)
            launches.abandon(launch, f"{node} was silent for longer than the lease of {lease}.")


def _mark_offline(node_id: int, seen_at: datetime | None) -> None:
    with exclusive():
        if not Node.objects.filter(pk=node_id, online=True, last_seen_at=seen_at).update(online=False):
            return
        node = Node.objects.get(pk=node_id)
        node.note("Went offline.")
        invalidation.touch(node_id, plan=True)
        notice = f"{node} went offline. The job may well be running; it"
        for launch in node.launches.live().of_jobs().exclude(state=LaunchState.PENDING):
            fate = "moves if its lease runs out" if launch.lease_s else "stays there, as it has no retries"
            if not launch.abandoned:
                jobs.record(launch.job.pk, "notice", f"{notice} {fate}.")


def _drain(launch: Launch) -> None:
    if not (launch.has_exited or launch.job.handler.tests_nodes):
        launches.drain(launch, f"{launch.node} was drained: {launch.node.cordon_reason}.")


def _expire(attempt: Attempt, now: datetime) -> None:
    with exclusive():
        if Attempt.objects.get(pk=attempt.pk).deadline <= now:  # It may just have been extended.
            launches.stop(attempt.job_id, Reason.EXPIRED, "The hold has expired.")
