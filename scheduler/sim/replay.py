"""The `replay` simulation: a trace goes through the whole queue, with only what the planner would know."""

import heapq
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ..booking import place
from ..cluster import MIX_WINDOW, Cluster
from ..cycle import Cycle
from ..estimates.history import History
from ..estimates.records import Run
from ..fair_share import UsageMeter
from ..feasibility import misfit_on
from ..forecasting import forecast
from ..gpu_types import type_matches
from ..model import Booking, Estimate, Job, Node, Request, Running, Settings, Snapshot
from ..repacking import REPACK_EVERY_S, repack
from .pack import add_to_job_mix
from .predict import by_submission
from .traces import TraceJob

FIFO = "fifo"
_QUOTE_WORK = 30_000


@dataclass(slots=True)
class Outcome:
    """What became of a job. One that never started has no `start_s`."""

    start_s: float | None = None
    nodes: tuple[str, ...] = ()
    predicted_start_s: float | None = None
    misfit: str = ""


def replay(
    nodes: Sequence[Node],
    jobs: Sequence[TraceJob],
    policy: str = Settings().policy,
    quotes: int = 500,
    booked_for: Mapping[int, float] | None = None,
) -> list[Outcome]:
    """Replay the jobs under a placement policy, or "fifo" for strict order. Forecast about `quotes` waits.

    `booked_for` turns some jobs, by their place in `jobs`, into bookings from these times. One that clashes
    has that as its `misfit`.
    """
    return _Replay(tuple(nodes), jobs, policy, quotes, booked_for or {}).run()


class _Replay:
    def __init__(
        self,
        nodes: tuple[Node, ...],
        jobs: Sequence[TraceJob],
        policy: str,
        quotes: int,
        booked_for: Mapping[int, float],
    ) -> None:
        self._booked_for, self._repacked_s = booked_for, -math.inf
        self._nodes, self._jobs, self._quotes = nodes, jobs, quotes
        self._fifo = policy == FIFO
        self._settings = (
            Settings(policy="best-fit", reservations=0) if self._fifo else Settings(policy=policy)
        )
        self._arrivals = deque(by_submission(jobs))
        self._now = jobs[self._arrivals[0]].submit_s
        self._cluster = Cluster(Snapshot(nodes, settings=self._settings), self._now)
        self._meter = UsageMeter({}, self._now, self._settings.half_life_s)
        self._history = History()
        self._outcomes = [Outcome() for _ in jobs]
        self._ends: list[tuple[float, int]] = []
        self._re_estimates: list[tuple[float, int]] = []
        self._fifo_queue: deque[Job] = deque()
        self._shape = cache(self._fitted)
        self._waited = 0

    def run(self) -> list[Outcome]:
        while self._arrivals or self._ends or self._next_booking_s() < math.inf:
            next_arrival_s = self._jobs[self._arrivals[0]].submit_s if self._arrivals else math.inf
            self._now = min(
                next_arrival_s, self._ends[0][0] if self._ends else math.inf, self._next_booking_s()
            )
            while self._ends and self._ends[0][0] <= self._now:
                self._finish(heapq.heappop(self._ends)[1])
            arrived = []
            while self._arrivals and self._jobs[self._arrivals[0]].submit_s <= self._now:
                arrived.append(self._arrivals.popleft())
                self._submit(arrived[-1])
            self._plan_fifo() if self._fifo else self._plan()
            self._quote(arrived)
        return self._outcomes

    def _next_booking_s(self) -> float:
        return next((at_s for at_s in self._cluster.calendar.starts_s if at_s > self._now), math.inf)

    def _book(self, number: int, request: Request) -> None:
        cluster, traced, start_s = self._cluster, self._jobs[number], self._booked_for[number]
        length_s = traced.duration_s or 1
        job = Job(number, request, traced.work.user, submitted_s=self._now, held="It is booked.")
        job = replace(job, time_limit_s=length_s, grace_s=0, is_hold=True)
        if booked := place(cluster, Booking(job, start_s, start_s + length_s), self._now):
            cluster.calendar = cluster.calendar.replacing(number, booked.booking)
            cluster.queue.jobs[number] = job
        else:
            self._outcomes[number].misfit = "It clashes with other bookings."

    def _submit(self, number: int) -> None:
        traced = self._jobs[number]
        request, self._outcomes[number].misfit = self._shape(traced.work.request)
        if self._outcomes[number].misfit:
            return
        if number in self._booked_for:
            self._book(number, request)
            return
        work = traced.work
        estimate = None if self._fifo else self._history.estimate(work, self._now)
        job = Job(
            number,
            request,
            work.user,
            submitted_s=self._now,
            time_limit_s=work.time_limit_s,
            estimate=estimate,
        )
        add_to_job_mix(self._cluster, job)
        if self._fifo:
            self._fifo_queue.append(job)
        else:
            self._cluster.queue.add(job)

    def _plan(self) -> None:
        cluster = self._cluster
        if not cluster.queue.jobs:
            return
        self._re_estimate()
        jobs_wait = len(cluster.queue.jobs) > len(cluster.calendar.bookings)
        if cluster.calendar and jobs_wait and self._now >= self._repacked_s + REPACK_EVERY_S:
            self._repacked_s = self._now
            repack(cluster, self._now)
        cluster.usage = self._meter.read(cluster.queue.users(), self._now)
        for run in [started.run for started in Cycle(cluster, self._now).starts()]:
            self._start(run)

    def _plan_fifo(self) -> None:
        """Plan in strict order, by showing the planner only the first waiting job."""
        queue = self._cluster.queue
        self._plan()
        while self._fifo_queue and not queue.jobs:
            queue.add(self._fifo_queue.popleft())
            self._plan()

    def _start(self, run: Running) -> None:
        number, traced = int(run.job.id), self._jobs[int(run.job.id)]
        outcome = self._outcomes[number]
        outcome.start_s, outcome.nodes = self._now, tuple(held.node for held in run.allocations)
        self._meter.start(run.job, self._now)
        if run.job.is_hold:
            heapq.heappush(self._ends, (self._booked_for[number] + (traced.duration_s or 1), number))
            return
        self._history.add(Run(number, traced.work, self._now, outcome="running"))
        if traced.duration_s is not None:
            heapq.heappush(self._ends, (self._now + traced.duration_s, number))
        if run.job.estimate:
            heapq.heappush(self._re_estimates, (self._now + run.job.estimate.p50_s, number))

    def _finish(self, number: int) -> None:
        run, traced = self._cluster.capacity.remove(number), self._jobs[number]
        self._meter.stop(run.job, self._now)
        if not run.job.is_hold:
            self._history.add(Run(number, traced.work, run.started_s, traced.duration_s, traced.outcome))

    def _re_estimate(self) -> None:
        """Estimate afresh the jobs that are halfway to their expected end, or past it."""
        capacity = self._cluster.capacity
        while self._re_estimates and self._re_estimates[0][0] <= self._now:
            number = heapq.heappop(self._re_estimates)[1]
            if number in capacity.runs and (left := self._remaining(capacity.runs[number])):
                capacity.set_end(number, self._now + left.p50_s)
                heapq.heappush(self._re_estimates, (self._now + max(left.p50_s / 2, 60), number))

    def _remaining(self, run: Running) -> Estimate | None:
        return self._history.remaining(self._jobs[int(run.job.id)].work, self._now - run.started_s, self._now)

    def _quote(self, arrived: list[int]) -> None:
        """Record predicted starts: now for jobs that started at once, a forecast for a sample of the rest."""
        cluster, sample = self._cluster, []
        for number in arrived:
            if self._outcomes[number].start_s is not None:
                self._outcomes[number].predicted_start_s = self._now
            elif number in cluster.queue.jobs and self._quotes and not self._fifo:
                # Which jobs will wait is not known ahead, so the spacing assumes that half of them do.
                if self._waited % max(len(self._jobs) // (2 * self._quotes), 1) == 0:
                    sample.append(number)
                self._waited += 1
        if not sample:
            return
        running = tuple(
            replace(run, remaining=self._remaining(run)) for run in cluster.capacity.runs.values()
        )
        queued, recent = tuple(cluster.queue.jobs.values()), tuple(cluster.recent[-MIX_WINDOW:])
        snapshot = Snapshot(
            self._nodes,
            running,
            queued,
            cluster.usage,
            recent=recent,
            settings=self._settings,
            bookings=tuple(cluster.calendar.bookings.values()),
        )
        for job_id, eta in forecast(snapshot, self._now, plays=0, work=_QUOTE_WORK, only=sample).items():
            if eta.start_p50_s is not None:
                self._outcomes[int(job_id)].predicted_start_s = self._now + eta.start_p50_s

    def _fitted(self, request: Request) -> tuple[Request, str]:
        """Return the request, spread over whole nodes if it is too large for one, and why it can't run."""
        fleet = self._cluster.fleet
        misfit = misfit_on(fleet, request)
        if misfit is None:
            return request, ""
        for spread in _on_whole_nodes(request, self._nodes):
            if misfit_on(fleet, spread) is None:
                return spread, ""
        return request, misfit.message


def _on_whole_nodes(request: Request, nodes: Sequence[Node]) -> list[Request]:
    """List ways to cover the request with whole nodes of one number of cards, the fewest nodes first."""
    by_cards: dict[int, list[Node]] = {}
    for node in nodes:
        if not request.gpus or (node.cards and type_matches(node.cards[0].type, request.gpu_types)):
            by_cards.setdefault(len(node.cards), []).append(node)
    ways = []
    for cards, alike in sorted(by_cards.items()):
        cpus = min((node.cpus for node in alike if node.cpus), default=0)
        ram_mb = min((node.ram_mb for node in alike if node.ram_mb), default=0)
        sizes = ((request.gpus, cards), (request.cpus, cpus), (request.ram_mb, ram_mb))
        count = max((math.ceil(request.nodes * need / have) for need, have in sizes if have), default=1)
        ways.append(Request(max(count, 1), cards, cpus=cpus, ram_mb=ram_mb, gpu_types=request.gpu_types))
    return sorted(ways, key=lambda way: way.nodes)
