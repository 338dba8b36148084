"""Which running jobs must make way for a booking or for a node's owner, when, and which can't be made to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .calendar import Outlook
from .cluster import Cluster
from .explain.format import listed
from .model import Booking, JobId, Running
from .node_arrays import FIRST_CARD, Floats
from .off_limits import Booked, latest_end_s
from .quotas import held_in, total
from .results import Eviction

_STOP_MARGIN_S = 3.0
"""Allowed, beyond its grace, for a stop to reach a job and for its end to be reported."""


class Way(NamedTuple):
    """What stands between a booking and its start."""

    victims: list[Running]
    """Jobs to stop in time."""
    blockers: list[JobId]
    """Jobs that may not be stopped."""
    obstacle: str
    """What may make it late all the same, as a sentence; "" for nothing."""


def stays_for(run: Running, booking: Booking) -> bool:
    """Tell whether a job may still be there at the booking's start, unless it is stopped."""
    return not run.stopping and latest_end_s(run) > booking.start_s


def gives_way(run: Running, booking: Booking, cluster: Cluster) -> bool:
    """Tell whether a job may be stopped for a booking.

    Besides preemptible jobs, those are borrowers of its maker's node, and jobs that were let in for their
    time limit, which a long set-up has pushed into the booking.
    """
    job, placed_s = run.job, run.started_s if run.placed_s is None else run.placed_s
    promised = booking.since_s <= placed_s < booking.start_s - (job.time_limit_s or math.inf) - job.grace_s
    own = cluster.calendar.nodes_of(booking.job.user) if job.user != booking.job.user else ()
    wanted = {part.node for part in booking.allocations} or own
    borrows = any(part.node in own and part.node in wanted for part in run.allocations)
    return job.preemptible or promised or borrows


def way_of(cluster: Cluster, booked: Booked) -> Way:
    """Find the jobs that hold the room, or the quota, that a booking needs at its start."""
    booking, capacity = booked.booking, cluster.capacity
    at_once = cluster.calendar.others_during(booking, math.nextafter(booking.start_s, math.inf))
    room = (capacity.empty - cluster.calendar.peak_of(at_once))[:, booked.columns]
    obstacle = _trouble(cluster, booked, room)
    here = np.zeros(len(cluster.fleet.nodes), dtype=bool)
    here[booked.columns] = True
    staying = {capacity.owners[part] for part in capacity.parts_on(here).tolist()}
    held = {
        job_id: capacity.held_by(capacity.parts_of([job_id]))[:, booked.columns]
        for job_id in staying
        if stays_for(capacity.runs[job_id], booking)
    }
    victims, fixed = _to_clear(cluster, booking, held, booked.needs - room)
    blockers = list(fixed)
    for account in cluster.accounts.of(booking.job):
        amounts = {
            job_id: np.array(held_in(cluster.fleet, run.allocations))
            for job_id, run in capacity.runs.items()
            if stays_for(run, booking) and job_id not in victims and account in cluster.accounts.of(run.job)
        }
        own = [one.booking for one in at_once if account in cluster.accounts.of(one.booking.job)]
        need = np.array(total(held_in(cluster.fleet, one.allocations) for one in (booking, *own)))
        short = need - [math.inf if limit is None else limit + 1e-9 for limit in account.limits]
        more, others = _to_clear(cluster, booking, amounts, short)
        victims, blockers = victims + more, blockers + others
        if (short > 0).any():
            obstacle = obstacle or f"Beside other bookings, it is over {account.title}."
        elif others and not fixed:
            obstacle = obstacle or f"{_named(others)} may still be using {account.title} then."
    if fixed:
        obstacle = obstacle or f"{_named(fixed)} may still be running there then, and can't be preempted."
    return Way([capacity.runs[job_id] for job_id in victims], blockers, obstacle)


def _to_clear(
    cluster: Cluster, booking: Booking, held: dict[JobId, Floats], short: Floats
) -> tuple[list[JobId], list[JobId]]:
    """Choose jobs to stop until nothing is `short`. Return them, and the others that are in the way.

    The shortest grace goes first, so a later choice never falls on a job that should have been told earlier.
    """
    runs, victims = cluster.capacity.runs, []
    short = short + sum(held.values())
    for job_id in sorted(
        held, key=lambda key: (runs[key].job.grace_s, runs[key].job.priority, -runs[key].started_s, key)
    ):
        if ((short > 0) & (held[job_id] > 0)).any() and gives_way(runs[job_id], booking, cluster):
            victims.append(job_id)
            short = short - held[job_id]
    fixed = [job_id for job_id in sorted(held) if ((short > 0) & (held[job_id] > 0)).any()]
    return victims, [job_id for job_id in fixed if job_id not in victims]


def _named(job_ids: list[JobId]) -> str:
    return f"Job{'s' * (len(job_ids) > 1)} {listed([str(job_id) for job_id in job_ids])}"


def _trouble(cluster: Cluster, booked: Booked, room: Floats) -> str:
    """Say what keeps a booking from its place even with none of our jobs there, or return ""."""
    fleet, booking = cluster.fleet, booked.booking
    for rank, (part, column) in enumerate(zip(booking.allocations, booked.columns.tolist(), strict=True)):
        node, lacking = fleet.nodes[column], room[:, rank] < booked.needs[:, rank]
        if node.unavailable:
            return f"{node.name} is {node.unavailable}."
        for at, card in enumerate(fleet.cards[column]):
            if lacking[FIRST_CARD + at] or lacking[FIRST_CARD + fleet.width + at]:
                state = card.unavailable or f"in use by {card.holder or 'another process'}"
                return f"On {part.node}, card {card.index} is {state}."
        if lacking.any():
            return f"{node.name} is short of RAM, CPUs or job slots."
    return ""


def planned_evictions(cluster: Cluster, outlook: Outlook, now: float) -> Iterator[tuple[float, Eviction]]:
    """Yield evictions, each with the time to ask for it. Those for a booking appear once it is near."""
    capacity, calendar = cluster.capacity, cluster.calendar
    lent = np.zeros(len(cluster.fleet.nodes), dtype=bool)
    lent[list(calendar.loans)] = True
    for part in capacity.parts_on(lent).tolist() if calendar.loans else ():
        run, column = capacity.runs[capacity.owners[part]], int(capacity.node[part])
        loan, until_s = calendar.loans[column], outlook.lent_until_s[column]
        if run.stopping or (loan.owner and run.job.user == loan.owner):
            continue
        cards = capacity.charges[cluster.fleet.vacancy, part]
        if any(cards[at] for node, at in outlook.claimed if node == column):
            yield (
                now,
                Eviction(run.job.id, f"{loan.owner} has begun to use its card on {loan.node}.", loan.node),
            )
        elif latest_end_s(run) > until_s or until_s <= now:
            reason = f"{loan.node} is {loan.terms}."
            yield until_s - run.job.grace_s - _STOP_MARGIN_S, Eviction(run.job.id, reason, loan.node)
    notice = notice_s(cluster) if calendar.booked else 0
    for booked in calendar.booked.values():
        if (booking := booked.booking).start_s - notice > now:
            break
        reason = f"Its room is booked from now on, by {booking.job.user} (booking {booking.job.id})."
        for run in way_of(cluster, booked).victims if cluster.fleet.up[booked.columns].all() else ():
            yield booking.start_s - run.job.grace_s - _STOP_MARGIN_S, Eviction(run.job.id, reason)


def notice_s(cluster: Cluster) -> float:
    """Return how long before a booking the first of the running jobs might have to be told to stop."""
    return max([run.job.grace_s for run in cluster.capacity.runs.values()], default=0) + _STOP_MARGIN_S
