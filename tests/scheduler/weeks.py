"""A few random days of a lab with limits, bookings and borrowed nodes, driven as the server drives `plan`.

Jobs are as awkward as they may be: each uses all of its grace, and many run into their time limit.
"""

import math
import random
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from gpufleet.hours import Hours
from scheduler import Booking, Loan, Planner, Quota, Running, Snapshot, book, plan, repacked
from tests.scheduler.builders import DAY, HOUR
from tests.scheduler.strategies import some_job, some_node

# Each is the day before the clocks change there. Lord Howe's move by half an hour, and Havana's at midnight.
EVES = [
    ("Europe/Berlin", (2027, 3, 27)),
    ("Europe/Berlin", (2027, 10, 30)),
    ("America/New_York", (2027, 3, 13)),
    ("America/Havana", (2027, 11, 6)),
    ("Australia/Lord_Howe", (2027, 4, 3)),
]
HOURS = ["19:00-08:00", "22:00-02:30", "02:30-12:00", "Sat", "Sat-Sun 00:30-01:45, 03:00-20:00"]
SPAN_S = 2 * DAY


@dataclass
class Story:
    state: Snapshot
    zone: ZoneInfo
    hours: dict = field(default_factory=dict)
    moments: list = field(default_factory=list)
    """The running jobs after each pass."""
    stays: list = field(default_factory=list)
    """Each run, with its end and whether it was stopped."""
    bookings: dict = field(default_factory=dict)
    """Each accepted one, what its maker was told, and who was running then."""
    refused: int = 0
    over_s: float = 0


def some_lab(rng):
    name, day = rng.choice(EVES)
    zone, began = ZoneInfo(name), datetime(*day, tzinfo=UTC)
    nodes = tuple(some_node(rng, f"n{at}", troubled=False) for at in range(rng.randint(1, 4)))
    hours = {node.name: Hours.parse(rng.choice(HOURS)) for node in nodes if rng.random() < 0.35}
    loans = tuple(
        Loan(
            node,
            rng.choice(["ann", "bob", ""]),
            tuple((a.timestamp(), b.timestamp()) for a, b in one.between(began, began + timedelta(9), zone)),
        )
        for node, one in hours.items()
    )
    state = Snapshot(
        nodes,
        quotas=rng.choice([{}, {"default": Quota(gpus=2.5, cpus=9, jobs=4)}]),
        user_quotas=rng.choice([{}, {"ann": Quota(gpus=1)}, {"bob": Quota(gpus=2), "cy": Quota(jobs=2)}]),
        draws_on={"stray": "default"},
        loans=loans,
    )
    return Story(state, zone, hours), began.timestamp()


def some_work(rng, job_id, now):
    return replace(
        some_job(rng, job_id, now),
        project=rng.choice(["default", "stray", "other"]),
        submitted_s=now,
        preemptible=rng.random() < 0.35,
        time_limit_s=rng.choice([None, 600, 2 * HOUR, 5 * HOUR]),
        grace_s=rng.choice([0, 30, 900]),
    )


def live_through(seed):
    rng = random.Random(seed)
    story, now = some_lab(rng)
    over_s, planner, ends = now + SPAN_S, Planner(), {}
    arrivals = sorted(now + rng.uniform(0, SPAN_S / 2) for _ in range(30))
    while now < over_s:
        _end_jobs(story, ends, now)
        while arrivals and arrivals[0] <= now:
            arrivals.pop(0)
            _arrive(story, rng, some_work(rng, len(arrivals), now), now)
        if rng.random() < 0.15:
            story.state = replace(story.state, bookings=repacked(story.state, now))
        planned = planner.plan(story.state, now, explain=())
        if rng.random() < 0.1:
            assert replace(plan(story.state, now), waits=()) == planned
        _commit(story, rng, planned, ends, now)
        now = min([*arrivals[:1], *ends.values(), planned.next_s or math.inf, over_s])
    story.stays += [(run, now, run.stopping) for run in story.state.running]
    story.over_s = now
    return story


def _end_jobs(story, ends, now):
    state = story.state
    ended = [run for run in state.running if ends[run.job.id] <= now]
    story.stays += [(run, ends.pop(run.job.id), run.stopping) for run in ended]
    again = tuple(replace(run.job, queued_s=now) for run in ended if run.stopping and not run.job.is_hold)
    running = tuple(run for run in state.running if run not in ended)
    story.state = replace(state, running=running, queued=state.queued + again)


def _arrive(story, rng, job, now):
    state = story.state
    if rng.random() < 0.3:
        start_s, length_s = now + rng.choice([0, 300, 2 * HOUR, 10 * HOUR]), rng.choice([HOUR, 6 * HOUR])
        job = replace(job, preemptible=False, is_hold=True, grace_s=0, time_limit_s=length_s, held="Booked.")
        offer = book(state, Booking(job, start_s, start_s + length_s), now)
        if not offer.booking:
            story.refused += 1
            if offer.next_free_s is None:
                return
            offer = book(state, Booking(job, offer.next_free_s, offer.next_free_s + length_s), now)
        story.bookings[job.id] = offer.booking, offer.problem, state.running
        state = replace(state, bookings=(*state.bookings, offer.booking))
    story.state = replace(state, queued=(*state.queued, job))


def _commit(story, rng, planned, ends, now):
    state = story.state
    queued, booked = {job.id: job for job in state.queued}, {one.job.id: one for one in state.bookings}
    told = {one.victim_id for one in planned.preemptions} | {one.job_id for one in planned.evictions}
    running = list(state.running)
    for start in planned.starts:
        job = queued.pop(start.job_id)
        if job.id in booked:
            job = replace(job, held="", time_limit_s=booked[job.id].end_s - now)
            ends[job.id] = booked[job.id].end_s
        else:
            wanted_s = rng.choice([300, 3 * HOUR, 30 * HOUR])
            ends[job.id] = now + min(wanted_s, (job.time_limit_s or math.inf) + job.grace_s)
        running.append(Running(job, start.allocations, now))
    for at, run in enumerate(running):
        if run.job.id in told and not run.stopping:
            running[at] = replace(run, stopping=True)
            ends[run.job.id] = min(ends[run.job.id], now + max(run.job.grace_s, 0.5))
    bookings = tuple(one.booking for one in planned.bookings)
    story.state = replace(state, running=tuple(running), queued=tuple(queued.values()), bookings=bookings)
    story.moments.append(running)
