"""Keeping each queued job's reason for waiting up to date, without rewriting a long queue at every pass."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import scheduler
from fleet.cluster import to_scheduler
from fleet.core import locking, notify, sql
from fleet.jobs.models import Job
from fleet.planning.shared_base.grouping import Group
from gpufleet.states import JobState

# A new job is explained at once. All are explained again this often, or in a long queue less often.
SHORT_QUEUE, EVERY_S, LONG_EVERY_S, JOBS_PER_S = 200, 1.0, 5.0, 500
# The head of the queue goes first, and the rest take turns.
MOST_WRITES = 1000


class _Stored(NamedTuple):
    queued_s: float | None
    job_ids: tuple[scheduler.JobId, ...]
    explanation: scheduler.Explanation


_Groups = Mapping[scheduler.JobId, Group]
_ByJob = dict[scheduler.JobId, _Stored]


class PendingReasons:
    def __init__(self) -> None:
        self._stored: _ByJob = {}
        """Longest ago first."""
        self._explained_all_s = 0.0

    def to_explain(self, snapshot: scheduler.Snapshot, now_s: float) -> list[scheduler.JobId] | None:
        """List the jobs that this pass should explain, or return None for all."""
        length = len(snapshot.queued)
        every_s = max(LONG_EVERY_S, length / JOBS_PER_S) if length > SHORT_QUEUE else EVERY_S
        if abs(now_s - self._explained_all_s) < every_s:
            known = self._stored
            new = (job for job in snapshot.queued if job.id not in known or known[job.id][0] != job.queued_s)
            return [job.id for job in new][:SHORT_QUEUE]
        self._explained_all_s = now_s
        queued = {job.id for job in snapshot.queued}
        self._stored = {pk: one for pk, one in self._stored.items() if pk in queued}
        return None

    def store(self, snapshot: scheduler.Snapshot, shared: _Groups, plan: scheduler.Plan) -> None:
        """Write the reasons that have changed, each once for all the jobs that share it."""
        changed = self._changed(snapshot, shared, plan) if plan.waits else {}
        if not changed:
            return
        alike: dict[int, list[_Stored]] = defaultdict(list)
        for one in changed.values():
            alike[id(one.explanation)].append(one)
        simulated = to_scheduler.simulated_cards(snapshot.nodes)
        writes = []
        for same in alike.values():
            placement = to_scheduler.placement_of(same[0].explanation, simulated).model_dump()
            writes.append(([pk for one in same for pk in one.job_ids], placement))
        try:
            with locking.unlocked_transaction():
                for ids, placement in writes:
                    sql.update(Job, {"pk": ids, "state": JobState.QUEUED}, wait=placement)
                notify.changed("jobs", *[f"job.{pk}" for ids, _ in writes for pk in ids][:SHORT_QUEUE])
        except locking.InUse:
            return
        for pk, one in changed.items():
            self._stored.pop(pk, None)
            self._stored[pk] = one

    def _changed(self, snapshot: scheduler.Snapshot, shared: _Groups, plan: scheduler.Plan) -> _ByJob:
        queued_s = {job.id: job.queued_s for job in snapshot.queued}
        changed = {}
        for wait in plan.waits:
            pk = wait.job_id
            job_ids = tuple(shared[pk].members) if pk in shared else (pk,)
            one = _Stored(queued_s[pk], job_ids, wait.explanation)
            if one != self._stored.get(pk):
                changed[pk] = one
        if len(changed) > MOST_WRITES:
            turn = {pk: at for at, pk in enumerate(self._stored)}
            ids = list(changed)
            ids[SHORT_QUEUE:] = sorted(ids[SHORT_QUEUE:], key=lambda pk: turn.get(pk, -1))
            changed = {pk: changed[pk] for pk in ids[:MOST_WRITES]}
        return changed
