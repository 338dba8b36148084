"""The queued jobs in the scheduler's terms. Each is read once, and again only after an event of its own."""

from dataclasses import dataclass, replace

import scheduler
from fleet.accounts.models import User
from fleet.cluster import to_scheduler
from fleet.core import sql
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import attach_owners
from fleet.lifecycle import retry_policy
from fleet.planning import sweep_limits
from fleet.planning.event_cursor import Feed
from fleet.planning.run_history import RunHistory
from fleet.planning.shared_base.grouping import Member
from gpufleet.states import JobState

JOB_MIX = 300
_READ_AT_ONCE = 500
_Nodes = tuple[scheduler.Node, ...]


@dataclass
class Known:
    work: scheduler.Work
    job: scheduler.Job
    avoid: dict[str, float]
    member: Member | None
    paused: bool
    sweep_id: int | None
    waits_for: list[int]
    estimated_after: int = -1


class Queued:
    def __init__(self, history: RunHistory) -> None:
        self.known: dict[int, Known] = {}
        self.recent: dict[int, scheduler.Request] = {}
        """The requests of the latest submissions."""
        self._history = history
        self._feed = Feed()

    def jobs(self, nodes: _Nodes, now_s: float, re_estimate: int) -> list[scheduler.Job]:
        self._catch_up()
        self._estimate(nodes, now_s, re_estimate)
        admins = set(sql.column(User, "username", is_superuser=True))
        jobs = {pk: _as_of(known, admins, now_s) for pk, known in self.known.items()}
        sweep_of = {pk: known.sweep_id for pk, known in self.known.items() if known.sweep_id}
        return list(sweep_limits.applied(jobs, sweep_of, nodes).values())

    def _catch_up(self) -> None:
        with self._feed.news() as events:
            if events is None:
                changed = list({*self.known, *sql.column(Job, "pk", state=JobState.QUEUED)})
                latest = list(Job.objects.order_by("-pk").values_list("pk", flat=True)[:JOB_MIX])
            else:
                changed = list({job_id for job_id, _ in events})
                latest = [job_id for job_id, kind in events if kind == "submitted"][-JOB_MIX:]
            for at in range(0, len(changed), _READ_AT_ONCE):
                self._read(changed[at : at + _READ_AT_ONCE])
            if latest:
                self.recent |= {
                    pk: to_scheduler.read_request(one)
                    for pk, one in sql.values(Job, "pk", "request", pk=latest)
                }
                self.recent = dict(sorted(self.recent.items())[-JOB_MIX:])

    def _read(self, ids: list[int]) -> None:
        jobs = sql.select(Job, pk=ids, state=JobState.QUEUED)
        attach_owners(jobs)
        parents = list({parent for job in jobs for parent in job.parsed.after})
        succeeded = set(sql.column(Job, "pk", pk=parents, state=JobState.SUCCEEDED))
        for pk in ids:
            self.known.pop(pk, None)
        for job in jobs:
            work, waits_for = to_scheduler.work_of(job), sorted(set(job.parsed.after) - succeeded)
            self.known[job.pk] = Known(
                work,
                to_scheduler.job_of(job, work),
                job.avoid,
                Member.of(job),
                job.paused,
                job.sweep_id,
                waits_for,
            )

    def _estimate(self, nodes: _Nodes, now_s: float, re_estimate: int) -> None:
        ended = self._history.ended
        stale = [
            known for known in self.known.values() if known.estimated_after < (ended if re_estimate else 0)
        ]
        if not stale:
            return
        stale.sort(key=lambda known: known.estimated_after)
        types = to_scheduler.real_card_types(nodes)
        alike: dict[scheduler.Work, scheduler.Estimate | None] = {}
        for known in stale:
            work = known.work
            if work not in alike:
                if known.estimated_after >= 0 and (re_estimate := re_estimate - 1) < 0:
                    break
                alike[work] = self._history.remaining(
                    work, now_s, to_scheduler.runs_simulated(work.request, types)
                )
            known.job, known.estimated_after = replace(known.job, estimate=alike[work]), ended


def _as_of(known: Known, admins: set[str], now_s: float) -> scheduler.Job:
    job = known.job
    if known.paused:
        return replace(job, held="It is paused, and waits to be resumed.")
    admin = job.user in admins or known.work.command == to_scheduler.HOLD
    if not (known.waits_for or known.avoid or job.admin != admin):
        return job
    return replace(
        job,
        admin=admin,
        avoid=retry_policy.avoided(known.avoid, now_s),
        held=to_scheduler.waits_for(known.waits_for),
        after=tuple(known.waits_for),
    )
