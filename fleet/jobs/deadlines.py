"""What happens because time has passed: silent nodes, leases, drains and holds."""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.utils import timezone

from fleet import news
from fleet.inventory.models import Node
from fleet.jobs import lifecycle, quarantine
from fleet.jobs.models import Attempt, Launch
from fleet.locking import exclusive
from gpufleet.states import JobState, LaunchState, Reason
from gpufleet.units import show_duration

log = logging.getLogger(__name__)
# A longer gap between two checks means that the server or its database was away.
GAP_S = 5.0
# Beyond the lease and the grace: time for the supervisor to notice, and for SIGKILL to work.
MARGIN_S = 5.0
CLAIM_S = 30.0


class Watch:
    """A node's silence counts only from when the server was last able to hear it."""

    def __init__(self) -> None:
        self.listening_since = self._checked_at = timezone.now()
        self._failures_seen: object = None

    def check(self) -> None:
        now = timezone.now()
        if abs((now - self._checked_at).total_seconds()) > GAP_S:
            self.listening_since = now
        self.expire(now)
        self._failures_seen = quarantine.review(self._failures_seen)
        self._checked_at = now

    def expire(self, now: datetime) -> None:
        cutoff = now - timedelta(seconds=settings.OFFLINE_AFTER_S)
        steps: list[Callable[[], object]] = []
        if self.listening_since < cutoff:
            silent = Node.objects.filter(online=True, last_seen_at__lt=cutoff)
            steps += [partial(_mark_offline, node, cutoff) for node in silent]
        waited_for = Launch.objects.live().filter(abandoned=False)
        steps += [
            partial(self._of_silent_node, launch, now) for launch in waited_for.filter(node__online=False)
        ]
        steps += [
            partial(_drain, launch)
            for launch in waited_for.of_jobs().filter(node__drain_at__lte=now, stop_reason="")
        ]
        holds = Attempt.objects.filter(state=JobState.RUNNING, job__kind="hold").exclude(started_at=None)
        steps += [
            partial(_expire_hold, hold, now) for hold in holds.select_related("job") if hold.deadline <= now
        ]
        # A worker that reports but can't even make a launch's folder never claims it.
        unclaimed_since = cutoff - timedelta(seconds=CLAIM_S)
        if self.listening_since < unclaimed_since:
            for launch in waited_for.filter(state=LaunchState.PENDING, placed_at__lt=unclaimed_since):
                steps.append(
                    partial(
                        lifecycle.take_back, launch, Reason.NODE_FAULT, f"{launch.node} did not take it up."
                    )
                )
        for step in steps:
            try:
                step()
            except Exception:
                log.exception("A deadline could not be applied; the others go on.")
                time.sleep(0.1)

    def _of_silent_node(self, launch: Launch, now: datetime) -> None:
        if launch.is_dispensable and launch.attempt.launches.get(rank=0).has_exited:
            lifecycle.abandon(launch, f"{launch.node} is silent, and training is over.")
        if launch.state != LaunchState.PENDING and launch.lease_s is None:
            return  # Silence is not death: without retries, a job stays with its node.
        with exclusive():
            node = Node.objects.get(pk=launch.node_id)
            if node.online or lifecycle.take_back(
                launch, Reason.HANDED_BACK, f"{node} went offline before starting it."
            ):
                return
            silent_s = (
                now - max(node.last_seen_at or self.listening_since, self.listening_since)
            ).total_seconds()
            if launch.lease_s and silent_s > launch.lease_s + launch.job.parsed.grace + MARGIN_S:
                lifecycle.abandon(
                    launch, f"{node} was silent for longer than the lease of {show_duration(launch.lease_s)}."
                )


def _mark_offline(node: Node, cutoff: datetime) -> None:
    with exclusive():
        if Node.objects.filter(pk=node.pk, online=True, last_seen_at__lt=cutoff).update(online=False):
            node.note("Went offline.")
            news.changed("nodes", f"node.{node.pk}", plan=True)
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


def _expire_hold(hold: Attempt, now: datetime) -> None:
    with exclusive():
        if Attempt.objects.get(pk=hold.pk).deadline <= now:  # It may just have been extended.
            lifecycle.stop(hold.job_id, Reason.EXPIRED, "The hold has expired.")
