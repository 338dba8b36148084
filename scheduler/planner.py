"""The entry points that turn a snapshot into a plan."""

from collections.abc import Collection
from operator import attrgetter

from .cluster import Cluster
from .cycle import Cycle
from .explain.starts import explain_booked_start, explain_start
from .explain.waits import WaitExplainer
from .model import JobId, Snapshot
from .results import BookingState, Plan, Preemption, Start, Wait


def plan(snapshot: Snapshot, now: float, explain: Collection[JobId] | None = None) -> Plan:
    """Decide what starts now and what is preempted, and say why each other queued job waits.

    `explain` limits `Plan.waits` to those jobs, each in full detail, and changes no decision. On a long
    queue, pass the new jobs' ids after an event, and None now and then to refresh every reason.
    """
    return _run_pass(Cluster(snapshot, now), now, explain)


class Planner:
    """Makes the same plans as `plan`, but keeps its cluster and applies only what each snapshot changes.

    Any snapshot may follow any other. Calls are quickest when the nodes and jobs that have not changed are
    the very same objects as before. Use a planner from one thread at a time.
    """

    def __init__(self) -> None:
        self._cluster: Cluster | None = None

    def plan(self, snapshot: Snapshot, now: float, explain: Collection[JobId] | None = None) -> Plan:
        """Return `plan(snapshot, now, explain)`. The plan's starts count only once a snapshot shows them."""
        # An update that raises must not leave a half-updated cluster for the next call.
        cluster, self._cluster = self._cluster, None
        if cluster is None or not cluster.update(snapshot, now):
            cluster = Cluster(snapshot, now)
        self._cluster = cluster
        return _run_pass(cluster.copy(), now, explain)


def _run_pass(cluster: Cluster, now: float, explain: Collection[JobId] | None) -> Plan:
    cycle = Cycle(cluster, now)
    starts: list[Start] = []
    more = False
    for started in cycle.starts():
        if len(starts) >= max(cycle.settings.max_starts, 1):
            more = True
            break
        run = started.run
        explanation = explain_start(started, cycle) if started.choice else explain_booked_start(run)
        starts.append(Start(run.job.id, run.allocations, explanation))
    evictions, next_s = cycle.evictions()
    bookings = tuple(
        BookingState(booking, cycle.obstacles.get(job_id, ""))
        for job_id, booking in cluster.calendar.bookings.items()
    )
    return Plan(
        tuple(starts), _preemptions(cycle), _waits(cycle, explain), more, tuple(evictions), bookings, next_s
    )


def _preemptions(cycle: Cycle) -> tuple[Preemption, ...]:
    return tuple(
        Preemption(victim, job_id, _why_preempted(cycle.cluster, victim, job_id))
        for job_id, preemption in cycle.preemptions.items()
        for victim in preemption.victims
    )


def _why_preempted(cluster: Cluster, victim: JobId, job_id: JobId) -> str:
    job, run = cluster.queue.jobs[job_id], cluster.capacity.runs[victim]
    own = cluster.calendar.nodes_of(job.user) if job.user != run.job.user else ()
    if node := next((part.node for part in run.allocations if part.node in own), ""):
        return f"{job.user}, who owns {node}, needs it for job {job_id}."
    return (
        f"Preempted to make room for job {job_id}, which has priority {job.priority} "
        f"(this job has {run.job.priority})."
    )


def _waits(cycle: Cycle, explain: Collection[JobId] | None) -> tuple[Wait, ...]:
    queue = cycle.cluster.queue.jobs
    wanted = queue.keys() if explain is None else queue.keys() & explain
    if not wanted:
        return ()
    explainer = WaitExplainer(cycle, cycle.settings.max_explained if explain is None else len(wanted))
    ready = cycle.order.find(job_id for job_id in wanted if not queue[job_id].held)
    waits = [explainer.explain(job, reached=at < cycle.reached) for at, job in ready]
    held = sorted((queue[job_id] for job_id in wanted if queue[job_id].held), key=attrgetter("id"))
    return (*waits, *map(explainer.explain, held))
