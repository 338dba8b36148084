"""How often workers report and pages refresh: less often in a large fleet, to bound the server's load."""

import time
from typing import Any

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from fleet.inventory.models import Node
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE

SYNCS_PER_S = 100
# A page waits a second between refreshes for every so many jobs that are queued or running.
JOBS_PER_PAUSE_S = 4000
LONGEST_PAUSE_S = 5
MEASURE_EVERY_NTH = 6
LIST_EVERY_NTH = 4


class _Count:
    def __init__(self, found: QuerySet[Any], every_s: float) -> None:
        self._found, self._every_s, self._due_s = found, every_s, float("-inf")
        self.last = 0

    def get(self) -> int:
        if time.monotonic() > self._due_s:
            self.last, self._due_s = self._found.count(), time.monotonic() + self._every_s
        return self.last


_nodes = _Count(Node.objects.filter(retired_at=None).exclude(credential_digest=""), every_s=5)
_jobs = _Count(Job.objects.filter(state__in=ACTIVE), every_s=30)
enrolled_nodes = _nodes.get


def is_large() -> bool:
    return least_gap_s() > 1


def least_gap_s() -> float:
    """Return the least time between two reports of a node that has only new output or readings."""
    return min(_nodes.get() / SYNCS_PER_S, float(settings.OFFLINE_AFTER_S) / 3)


def interval_s() -> float:
    return max(float(settings.SYNC_INTERVAL_S), least_gap_s())


def page_pause_s() -> float:
    _nodes.get(), _jobs.get()
    return last_page_pause_s()


def last_page_pause_s() -> float:
    """Return `page_pause_s` as last counted, for an event loop, which must not ask the database."""
    return min(LONGEST_PAUSE_S, max(_nodes.last / SYNCS_PER_S, _jobs.last / JOBS_PER_PAUSE_S))


def list_lag_s() -> float:
    """Return how old a reading may be where a large fleet is read whole. Other changes show at once."""
    return LIST_EVERY_NTH * least_gap_s() if is_large() else 0


def measured_span_s(node: Node) -> float:
    """Return how long a time the node's next reading stands for, in the figures of its jobs.

    In a large fleet that is 0 for most readings, and one in every few stands for them all.
    """
    now_s = timezone.now().timestamp()
    last_s = node.last_seen_at.timestamp() if node.last_seen_at else now_s
    span_s = min(max(0, now_s - last_s), float(settings.OFFLINE_AFTER_S))
    if not is_large():
        return span_s
    period_s, own_s = MEASURE_EVERY_NTH * least_gap_s(), now_s + node.pk
    return period_s * (own_s // period_s - (own_s - span_s) // period_s)
