"""What happens because time has passed: silent nodes, leases, drains and holds."""

import logging
import time
from collections.abc import Callable
from datetime import datetime
from functools import cache, partial

from django.conf import settings
from django.db import InterfaceError, OperationalError
from django.utils import timezone

from fleet import lifecycle
from fleet.core import sql
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.kind import KINDS, kind_named
from fleet.jobs.models import Attempt, Launch
from fleet.jobs.models.launches import LIVE
from fleet.lifecycle import node_quarantine
from gpufleet.states import JobState, LaunchState, Reason
from gpufleet.units import show_duration

log = logging.getLogger(__name__)
# A longer gap between two checks means that the server or its database was away.
GAP_S = 5.0
# Beyond the lease and the grace: time for the supervisor to notice, and for SIGKILL to work.
MARGIN_S = 5.0
CLAIM_S = 30.0


class TimeoutWatch:
    """A node's silence is timed on this process's own clock, and only while it is able to hear the node.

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
        for attempt in Attempt.objects.filter(
            state=JobState.RUNNING, job__kind__in=_kinds_that_run_nothing()
        ):
            if attempt.started_at and attempt.deadline <= now:
                steps.append(partial(_expire, attempt, now))
        # A worker that reports but can't even make a launch's folder never claims it.
        patience_s = settings.OFFLINE_AFTER_S + CLAIM_S
        for launch in sql.select(Launch, state=LaunchState.PENDING):
            if min(now_s - self._listening_since_s, (now - launch.placed_at).total_seconds()) > patience_s:
                steps.append(
                    partial(
                        lifecycle.unassign, launch, Reason.NODE_FAULT, f"{launch.node} did not take it up."
                    )
                )
        for step in steps:
            try:
                step()
            except (OperationalError, InterfaceError):
                raise
            except Exception:
                log.exception("A deadline could not be applied; the others go on.")
                time.sleep(0.1)


def _of_silent_node(launch: Launch, seen_at: datetime | None, silent_s: float) -> None:
    if launch.is_dispensable and launch.attempt.launches.get(rank=0).has_exited:
        lifecycle.abandon(launch, f"{launch.node} is silent, and training is over.")
    # Silence is not death: without retries, a job stays with its node.
    lapsed = (
        launch.lease_s
        and silent_s > launch.lease_s
        and silent_s > launch.lease_s + launch.job.parsed.grace + MARGIN_S
    )
    if not (lapsed or launch.state == LaunchState.PENDING):
        return
    with exclusive():
        node = Node.objects.get(pk=launch.node_id)
        if node.online or node.last_seen_at != seen_at:
            return
        if (
            not lifecycle.unassign(launch, Reason.HANDED_BACK, f"{node} went offline before starting it.")
            and lapsed
        ):
            lease = show_duration(launch.lease_s or 0)
            lifecycle.abandon(launch, f"{node} was silent for longer than the lease of {lease}.")


def _mark_offline(node_id: int, seen_at: datetime | None) -> None:
    with exclusive():
        if sql.update(Node, {"pk": node_id, "online": True, "last_seen_at": seen_at}, online=False):
            node = Node.objects.get(pk=node_id)
            node.note("Went offline.")
            invalidation.touch(node_id, plan=True)
            for launch in (
                node.launches.live().of_jobs().filter(abandoned=False).exclude(state=LaunchState.PENDING)
            ):
                fate = (
                    "moves if its lease runs out" if launch.lease_s else "stays there, as it has no retries"
                )
                lifecycle.record(
                    launch.job.pk, "notice", f"{node} went offline. The job may well be running; it {fate}."
                )


def _drain(launch: Launch) -> None:
    if not launch.has_exited:
        lifecycle.drain(launch, f"{launch.node} was drained: {launch.node.cordon_reason}.")


@cache
def _kinds_that_run_nothing() -> list[str]:
    """List the kinds whose time limit is the server's to apply, as it may be extended."""
    return [name for name in KINDS if not kind_named(name).runs_code]


def _expire(attempt: Attempt, now: datetime) -> None:
    with exclusive():
        if Attempt.objects.get(pk=attempt.pk).deadline <= now:  # It may just have been extended.
            lifecycle.stop(attempt.job_id, Reason.EXPIRED, "The hold has expired.")
