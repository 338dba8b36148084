"""One pass over the queue. The live planner, the forecast and the simulator all run this."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from .demand import Ask, Demand, Misses
from .fleet import Fleet, Floats, Ints
from .ledger import Ledger
from .model import Job, JobId, Quota, Request, Running, Snapshot
from .ordering import Queue, ages_waited
from .placement import Choice, Placer
from .preemption import Claim, Preemptor
from .quotas import QuotaBook
from .reservations import Holds

MIX_WINDOW = 2000
_MOST_DEMANDS = 2048
_MOST_PREEMPTORS = 16
_MOST_RESERVED = 16


class Cluster:
    """A snapshot in working form. A pass moves jobs from `queue` into `ledger`."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.fleet = Fleet(snapshot.nodes, snapshot.settings)
        running = sorted(snapshot.running, key=attrgetter("job.id"))
        self.ledger = Ledger(self.fleet, running, now)
        self.queue = Queue(self.fleet, snapshot.queued)
        self.usage = dict(snapshot.usage)
        self.quotas: Mapping[str, Quota] = snapshot.quotas
        self.recent = list(snapshot.recent)
        self.placer = Placer(self.fleet, self._mix)
        self._present = (running, snapshot.queued)
        self._demands: dict[Ask, Demand] = {}

    def ask(self, job: Job, most_part: float = 1.0) -> Ask:
        user = job.user if self.fleet.restricted and not job.admin else None
        return Ask(job.request, user, job.avoid, most_part)

    def demand(self, ask: Ask) -> Demand:
        demand = self._demands.get(ask)
        if demand is None:
            if len(self._demands) >= _MOST_DEMANDS:
                self._demands.clear()
            demand = self._demands[ask] = Demand(self.fleet, ask)
        return demand

    def _mix(self) -> Iterator[Request]:
        """Recent requests; without any, those of the jobs that are here."""
        if self.recent:
            return iter(self.recent[-MIX_WINDOW:])
        running, queued = self._present
        jobs = chain(sorted(queued, key=attrgetter("id")), (run.job for run in running))
        return (job.request for job in islice(jobs, MIX_WINDOW))


class Started(NamedTuple):
    run: Running
    choice: Choice
    room: Floats
    """The room that it chose from. Valid only until the pass goes on."""


class Cycle:
    """Takes jobs in queue order: start it if it fits; else preempt for it; else reserve for it."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self.settings = cluster.fleet.settings
        self._line = cluster.queue.line(cluster.usage, now)
        self.order = self._line.jobs
        self.holds = Holds(cluster.ledger, now)
        self.book = QuotaBook(cluster.fleet, cluster.quotas, cluster.ledger.runs)
        self.over_quota: dict[JobId, str] = {}
        self.reserved: dict[JobId, Ints] = {}
        self.claims: dict[JobId, Claim] = {}
        self.reached = 0
        """How many jobs of `order` the pass has dealt with."""
        self.looks = 0
        """How many asks it has tried on the whole fleet, which is most of its cost."""
        self._preemptors = 0
        self._full, self._too_large = Misses(), Misses()
        self._longest_s: dict[Ask, float] = {}

    def starts(self) -> Iterator[Started]:
        """Run the pass, yielding each job just before it is entered in the ledger."""
        quotas = self.book.quotas
        for at, job, run_s in self._line.walk(quotas):
            self.reached = at
            ask = self._within_quota(job) if job.project in quotas else self.cluster.ask(job)
            if ask is None:
                continue
            longest_s = self._backfill_s(ask)
            if longest_s > 0 and run_s <= longest_s and (started := self._place(job, ask)):
                yield started
                self._enter(started)
            elif not self._claim(job, ask) and not self._reserve(job, ask) and job.project not in quotas:
                self._line.skip_like(at, self._least_to_fail(job, ask), longest_s if longest_s > 0 else -1)
        self.reached = len(self.order)

    def _least_to_fail(self, job: Job, ask: Ask) -> Request:
        """A job that lacks cards, and may not preempt or reserve, would fail with no CPUs or RAM at all."""
        if self.holds.exhausted and job.priority <= self._preemptor.lowest:
            cards = self.cluster.demand(ask).fitting_cards(self.cluster.ledger.room).sum(axis=0)
            if (cards >= job.request.gpus).sum() < job.request.nodes:
                return replace(job.request, cpus=0, ram_mb=0)
        return job.request

    def _within_quota(self, job: Job) -> Ask | None:
        if refusal := self.book.refusal(job, ages_waited(job, self.now, self.settings) > 0):
            self.over_quota[job.id] = refusal
            return None
        return self.cluster.ask(job, self.book.most_part(job))

    def _backfill_s(self, ask: Ask) -> float:
        """How long a job may run and still find room: no more than 0 if there is none.

        Room only shrinks during a pass, so what an ask found earlier bounds what it can find now.
        """
        if self._full.covers(ask):
            return 0.0
        longest_s = self._longest_s.get(ask)
        if longest_s is None:
            self.looks += 1
            longest_s = self._longest_s[ask] = self.holds.longest_backfill_s(self.cluster.demand(ask))
            if longest_s <= 0:
                self._full.add(ask)
        return longest_s

    def _place(self, job: Job, ask: Ask) -> Started | None:
        demand = self.cluster.demand(ask)
        room = self.holds.room_for(job, demand)
        choice = self.cluster.placer.choose(demand, room)
        if choice is None:
            del self._longest_s[ask]
            return None
        return Started(Running(job, choice.allocations(), self.now), choice, room)

    def _enter(self, started: Started) -> None:
        run, choice = started.run, started.choice
        columns, charges = choice.columns, choice.charges
        self.holds.note_start(run.job, choice.demand, columns, charges)
        self.cluster.ledger.add(run, columns, charges)
        self.book.add(run)
        del self.cluster.queue.jobs[run.job.id]

    @cached_property
    def _preemptor(self) -> Preemptor:
        return Preemptor(self.cluster.ledger, self.holds, self.now)

    def _claim(self, job: Job, ask: Ask) -> bool:
        preemptor = self._preemptor
        if job.priority <= preemptor.lowest or self._preemptors >= _MOST_PREEMPTORS:
            return False
        if preemptor.hopeless(job.priority, ask):
            return False
        claim = preemptor.claim(job, self.cluster.demand(ask))
        if claim is None:
            return False
        self.claims[job.id] = claim
        self._preemptors += bool(claim.victims)
        self.book.promise(job)
        return True

    def _reserve(self, job: Job, ask: Ask) -> bool:
        if self.holds.exhausted or len(self.reserved) >= _MOST_RESERVED or self._too_large.covers(ask):
            return False
        self.looks += 1
        ages = ages_waited(job, self.now, self.settings)
        columns = self.holds.reserve(job, self.cluster.demand(ask), ages)
        if columns is None:
            self._too_large.add(ask)
        else:
            self.reserved[job.id] = columns
            self.book.promise(job)
        return columns is not None
