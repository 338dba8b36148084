"""A snapshot in the form that a pass works on, and how it is brought up to date with the next snapshot."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from operator import attrgetter

from .calendar import Calendar
from .capacity import Capacity
from .changes import ChangeTracker
from .matching import Constraints, Matcher
from .model import NO_FILES, Job, JobId, Node, Request, Snapshot
from .node_arrays import NodeArrays, same_configuration
from .off_limits import OffLimits
from .ordering import Queue
from .placement import Placer
from .quotas import Accounts

MIX_WINDOW = 2000
_MOST_MATCHERS = 2048


class Cluster:
    """Nodes, running jobs and the queue as arrays. A pass moves jobs from `queue` into `capacity`."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._running = ChangeTracker(snapshot.running, attrgetter("job.id"))
        self._queued = ChangeTracker(snapshot.queued, attrgetter("id"))
        self.fleet = NodeArrays(snapshot.nodes, snapshot.settings)
        self.capacity = Capacity(self.fleet, self._running.sorted(), now)
        self._promised = snapshot.bookings, snapshot.loans
        self.calendar = Calendar(self.fleet, *self._promised)
        self.sure_bookings: frozenset[JobId] = frozenset()
        """Those that a pass found nothing in the way of. Later passes keep them so, while the nodes stay."""
        self.queue = Queue(self.fleet, self._queued.items.values(), self.calendar.owners)
        self.usage, self.accounts, self.recent = snapshot.usage, Accounts(snapshot), list(snapshot.recent)
        self.placer = Placer(self.fleet, self._job_mix_requests)
        self._matchers: dict[Constraints, Matcher] = {}
        self._previous_matchers: dict[Constraints, Matcher] = {}

    def copy(self) -> "Cluster":
        """Return a copy with its own jobs, so that a pass can run on it and leave this one as it is."""
        clone = copy.copy(self)
        clone.capacity, clone.queue = self.capacity.copy(), self.queue.copy()
        return clone

    def update(self, snapshot: Snapshot, now: float) -> bool:
        """Apply the differences from the last snapshot. Passes must have run only on copies.

        Return False, having changed nothing, if the settings, the nodes' configuration or their owners
        differ: every array depends on those, so the caller needs a new `Cluster`.
        """
        nodes = self._changed_nodes(snapshot)
        promised = snapshot.bookings, snapshot.loans
        calendar = self.calendar if promised == self._promised else Calendar(self.fleet, *promised)
        if nodes is None or calendar.owners != self.calendar.owners:
            return False
        self._promised, self.calendar = promised, calendar
        columns = [self.fleet.set_readings(node) for node in nodes]
        self.capacity.update(*self._running.update(snapshot.running), columns, now)
        self.queue.update(*self._queued.update(snapshot.queued))
        recent = list(snapshot.recent)
        if not recent or recent != self.recent:
            self.placer.reset_job_mix()
        self.usage, self.accounts, self.recent = snapshot.usage, Accounts(snapshot), recent
        # Matchers are large, so only those of the last pass stay. Of the readings, they hold only the disks'.
        self._previous_matchers = {
            constraints: matcher
            for constraints, matcher in self._matchers.items()
            if not nodes or constraints.request.files == NO_FILES
        }
        self._matchers = {}
        return True

    def constraints(
        self, job: Job, most_part: float = 1.0, off_limits: OffLimits | None = None
    ) -> Constraints:
        user = job.user if self.fleet.restricted and not job.admin else None
        return Constraints(job.request, user, job.avoid, most_part, off_limits)

    def matcher(self, constraints: Constraints) -> Matcher:
        """Return the matcher for these constraints, from the cache if it is there."""
        matcher = self._matchers.get(constraints)
        if matcher is None:
            if len(self._matchers) >= _MOST_MATCHERS:
                self._matchers.clear()
            matcher = self._previous_matchers.get(constraints) or Matcher(self.fleet, constraints)
            self._matchers[constraints] = matcher
        return matcher

    def _changed_nodes(self, snapshot: Snapshot) -> list[Node] | None:
        """Return the nodes whose readings may have changed, or None if more than readings has."""
        fleet, nodes = self.fleet, snapshot.nodes
        if snapshot.settings != fleet.settings or len(nodes) != len(fleet.nodes):
            return None
        if {node.name for node in nodes} != fleet.column.keys():
            return None
        pairs = [(old, new) for new in nodes if (old := fleet.nodes[fleet.column[new.name]]) is not new]
        if not all(same_configuration(old, new) for old, new in pairs):
            return None
        return [new for _, new in pairs]

    def _job_mix_requests(self) -> Iterator[Request]:
        """Yield the recent requests; without any, those of the snapshot's jobs."""
        if self.recent:
            return iter(self.recent[-MIX_WINDOW:])
        jobs = chain(self._queued.sorted(), (run.job for run in self._running.sorted()))
        return (job.request for job in islice(jobs, MIX_WINDOW))
