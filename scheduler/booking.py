"""Choosing the nodes and cards for a booking, and the next free time for one that clashes."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .calendar import lent_until_s
from .cluster import Cluster
from .eviction import gives_way, stays_for, way_of
from .explain.format import describe_request, listed
from .matching import Matcher
from .model import Booking, JobId, Loan, Running, Snapshot
from .node_arrays import Flags, Floats, Ints
from .off_limits import Booked, as_arrays, latest_end_s
from .quotas import NOTHING, held_in, least_need, most_booked, total

_MOST_TIMES_TRIED = 200


class Offer(NamedTuple):
    """The answer to a wish for a booking."""

    booking: Booking | None
    """With its place; None if it is refused."""
    problem: str
    """Why it is refused, or else what may make it late. "" for neither."""
    next_free_s: float | None = None
    """For a refused one, the first later start that would be taken."""


def book(snapshot: Snapshot, wish: Booking, now: float) -> Offer:
    """Find a place for a booking, instead of any that its job has now. The queue is ignored."""
    cluster = Cluster(replace(snapshot, queued=()), now)
    if booked := place(cluster, wish, now):
        way = way_of(cluster, booked)
        slow = next((run for run in way.victims if now + run.job.grace_s > wish.start_s), None)
        grace = f"Job {slow.job.id} is there, and has its grace to leave." if slow else ""
        return Offer(booked.booking, way.obstacle or grace)
    length_s = wish.end_s - wish.start_s
    later = (replace(wish, start_s=at_s, end_s=at_s + length_s) for at_s in _later_starts(cluster, wish))
    free_s = next((one.start_s for one in later if place(cluster, one, now)), None)
    return Offer(None, refusal(cluster, wish), free_s)


def overstay(snapshot: Snapshot, job_id: JobId, until_s: float | None, now: float) -> str:
    """Say what a running job would overrun if its time limit ended then (None: never), or return ""."""
    running = {run.job.id: run for run in snapshot.running}
    if (run := running.get(job_id)) is None or run.job.preemptible:
        return ""
    limit_s = None if until_s is None else until_s - run.started_s
    run = running[job_id] = replace(run, job=replace(run.job, time_limit_s=limit_s), placed_s=-math.inf)
    for loan in snapshot.loans:
        borrows = loan.owner != run.job.user and any(part.node == loan.node for part in run.allocations)
        if borrows and latest_end_s(run) > lent_until_s(loan, now):
            return f"It would not be gone in time, as {loan.node} is {loan.terms}."
    cluster = Cluster(replace(snapshot, running=tuple(running.values()), queued=()), now)
    for booked in cluster.calendar.booked.values():
        if job_id in way_of(cluster, booked).blockers:
            booking = booked.booking
            return f"It would run into booking {booking.job.id} of {booking.job.user}, {booking.period}."
    return ""


def place(
    cluster: Cluster, wish: Booking, now: float, *, only_sure: bool = False, within: Flags | bool = True
) -> Booked | None:
    """Choose a place that nothing can keep the booking from; else the one that should be clear soonest."""
    most_part, over = _room_in_limits(cluster, wish)
    if over:
        return None
    matcher = cluster.matcher(cluster.constraints(wish.job, most_part))
    among = matcher.eligible & within
    for column, loan in cluster.calendar.loans.items():
        among[column] &= not _not_lent(loan, wish)
    while booked := _best_place(cluster, matcher, among, replace(wish, allocations=()), now, only_sure):
        if not (harmed := _put_in_doubt(cluster, booked)):
            return booked
        if not len(shared := np.intersect1d(booked.columns, harmed.columns)):
            return None
        among[shared] = False
    return None


def _not_lent(loan: Loan, booking: Booking) -> str:
    """Say why a borrowed node can't be booked. What an owner may take back is promised to no other."""
    if loan.owner:
        return f"{loan.node} belongs to {loan.owner}, who alone may book it" * (
            loan.owner != booking.job.user
        )
    is_lent = any(start_s <= booking.start_s and booking.end_s <= end_s for start_s, end_s in loan.hours)
    return "" if is_lent else f"{loan.node} is {loan.terms}"


def may_keep(cluster: Cluster, booked: Booked) -> bool:
    """Tell whether a booking still has a right to its place, and the place still suits it."""
    booking, fleet, loans = booked.booking, cluster.fleet, cluster.calendar.loans
    matcher, held = cluster.matcher(cluster.constraints(booking.job)), held_in(fleet, booking.allocations)
    return bool(
        matcher.wanted[booked.columns].all()
        and matcher.suitable[:, booked.columns][booked.charges[fleet.vacancy] > 0].all()
        and not any(
            _not_lent(loans[column], booking) for column in booked.columns.tolist() if column in loans
        )
        and not any(account.exceeded(NOTHING, held) for account in cluster.accounts.of(booking.job))
    )


def _put_in_doubt(cluster: Cluster, new: Booked) -> Booked | None:
    """Find a sure booking that could be late, if a running job stayed on and this one were made."""
    with_it = copy.copy(cluster)
    with_it.calendar = cluster.calendar.replacing(new.booking.job.id, new.booking)
    accounts = set(cluster.accounts.of(new.booking.job))
    for other in cluster.calendar.others_during(new.booking, new.booking.end_s):
        meets = np.isin(other.columns, new.columns).any() or accounts & {
            *cluster.accounts.of(other.booking.job)
        }
        if meets and way_of(with_it, other).obstacle and not way_of(cluster, other).obstacle:
            return other
    return None


def _best_place(
    cluster: Cluster, matcher: Matcher, among: Flags, wish: Booking, now: float, only_sure: bool
) -> Booked | None:
    capacity, calendar, fleet = cluster.capacity, cluster.calendar, cluster.fleet
    booked = calendar.peak_of(calendar.others_during(wish, wish.end_s))
    staying = [job_id for job_id, run in capacity.runs.items() if stays_for(run, wish)]
    fixed = [job_id for job_id in staying if not gives_way(capacity.runs[job_id], wish, cluster)]
    fixed += [
        key for key, run in capacity.runs.items() if run.stopping and now + run.job.grace_s > wish.start_s
    ]
    room = capacity.empty - booked - capacity.held_by(capacity.parts_of(fixed))
    is_sure = matcher.fits(room, among)
    if not is_sure:
        if only_sure:
            return None
        room = _in_service(cluster) - booked - capacity.held_by(capacity.parts_of(_holds(cluster, wish)))
        if not matcher.fits(room, among):
            return None
    late_s = np.zeros(fleet.kind.shape) if is_sure else _lateness_s(cluster, fixed, wish, now)
    stops = capacity.held_by(capacity.parts_of(staying))[fleet.vacancy]
    costs = [late_s, -fleet.speed, stops, _idle_s(cluster, wish, now)]
    columns, picked = _cheapest(cluster, matcher, room, among, costs)
    charges = matcher.charge(room[:, columns], columns, picked)
    parts = tuple(matcher.allocation(column, charges[:, at]) for at, column in enumerate(columns.tolist()))
    return as_arrays(fleet, replace(wish, allocations=parts, since_s=wish.since_s or now))


def _cheapest(
    cluster: Cluster, matcher: Matcher, room: Floats, among: Flags, costs: list[Floats]
) -> tuple[Ints, Flags]:
    """Pick nodes and their cards. `costs` are by card, and each only breaks the ties of the one before."""
    fit, calendar = matcher.fit(room, among=among), cluster.calendar
    picked = np.lexsort((*reversed(costs), ~fit.cards), axis=0).argsort(axis=0) < matcher.gpus
    late_s, slowness, stops, idle_s = (np.where(picked, cost, -np.inf).max(axis=0) for cost in costs)
    unbooked = np.ones(len(among))
    for booked in calendar.booked.values():
        unbooked[booked.columns] = 0
    # Bookings keep to few nodes, as each of those is lost to long jobs that need a whole node.
    order = np.lexsort((idle_s, unbooked, stops, slowness, late_s, ~fit.nodes))
    columns = np.sort(order[: matcher.request.nodes])
    return columns, picked[:, columns]


def _expected_ends(cluster: Cluster, parts: Ints, now: float) -> Floats:
    """Return, for each card, when the last of these parts on it should end; `now` for none."""
    capacity, ends = cluster.capacity, np.full(cluster.fleet.kind.shape, now)
    at, part = np.nonzero(capacity.charges[cluster.fleet.vacancy][:, parts])
    np.maximum.at(ends, (at, capacity.node[parts][part]), capacity.expect_ends(parts, now)[part])
    return ends


def _lateness_s(cluster: Cluster, fixed: list[JobId], wish: Booking, now: float) -> Floats:
    """Return how long each card should stay taken. Nothing says when another program will be done."""
    ends = _expected_ends(cluster, cluster.capacity.parts_of(fixed), now)
    return np.where(cluster.capacity.empty[cluster.fleet.vacancy] < 0, wish.end_s, ends) - now


def _idle_s(cluster: Cluster, wish: Booking, now: float) -> Floats:
    """Return how much longer each card would be kept from jobs without a time limit, were it booked."""
    capacity, fleet = cluster.capacity, cluster.fleet
    free_s = _expected_ends(cluster, np.flatnonzero(capacity.node >= 0), now)
    for job_id, booked in cluster.calendar.booked.items():
        if job_id != wish.job.id:
            ends_s = np.where(booked.charges[fleet.vacancy] > 0, booked.booking.end_s, now)
            free_s[:, booked.columns] = np.maximum(free_s[:, booked.columns], ends_s)
    return np.maximum(wish.start_s - free_s, 0)


def _in_service(cluster: Cluster) -> Floats:
    """Return the installed room, without the cards that are out of service."""
    fleet, room = cluster.fleet, cluster.fleet.installed.copy()
    for column, cards in enumerate(fleet.cards):
        out = [at for at, card in enumerate(cards) if card.unavailable]
        room[fleet.free][out, column] = room[fleet.vacancy][out, column] = -1
    return room


def _holds(cluster: Cluster, wish: Booking) -> list[JobId]:
    """List the running holds that last into a booking. Unlike other jobs, they seldom end early."""
    return [
        job_id
        for job_id, run in cluster.capacity.runs.items()
        if run.job.is_hold and stays_for(run, wish) and not gives_way(run, wish, cluster)
    ]


def _room_in_limits(cluster: Cluster, wish: Booking) -> tuple[float, str]:
    """Return the largest part of each card that the booking may take, and why it can't be made at all."""
    fleet, accounts, runs, request = cluster.fleet, cluster.accounts, cluster.capacity.runs, wish.job.request
    most_part = 1.0
    for account in accounts.of(wish.job):
        others = [one.booking for one in cluster.calendar.others_during(wish, wish.end_s)]
        own = [one for one in others if account in accounts.of(one.job)]
        holds = [runs[job_id] for job_id in _holds(cluster, wish) if account in accounts.of(runs[job_id].job)]
        held = total([most_booked(fleet, own), *(held_in(fleet, run.allocations) for run in holds)])
        need = least_need(fleet, request)
        if over := account.exceeded(held, need):
            beside = listed([str(run.job.id) for run in holds] + [str(one.job.id) for one in own])
            subject = "It is over" if account.exceeded(NOTHING, need) else f"Beside hold {beside}, it is over"
            return 0, f"{subject} {account.title}, {account.in_words(over[0])}; an admin can raise that."
        if account.quota.gpus is not None and request.gpus:
            most_part = min(most_part, (account.quota.gpus - held[0]) / request.gpus / request.nodes + 1e-9)
    return most_part, ""


def refusal(cluster: Cluster, wish: Booking) -> str:
    """Say why a booking has no place."""
    if over := _room_in_limits(cluster, wish)[1]:
        return over
    fleet, capacity, calendar = cluster.fleet, cluster.capacity, cluster.calendar
    matcher = cluster.matcher(cluster.constraints(wish.job))
    able = matcher.fit(_in_service(cluster)).nodes
    clashes: list[Running | Booking] = [
        *(capacity.runs[job_id] for job_id in _holds(cluster, wish)),
        *(one.booking for one in calendar.others_during(wish, wish.end_s)),
    ]
    named = [
        f"hold {one.job.id} of {one.job.user}"
        for one in clashes
        if any(able[fleet.column[part.node]] for part in one.allocations if part.node in fleet.column)
        or {*cluster.accounts.of(one.job)} & {*cluster.accounts.of(wish.job)}
    ]
    reasons = [f"it clashes with {listed(named)}"] * bool(named) + [
        said for column, loan in calendar.loans.items() if able[column] and (said := _not_lent(loan, wish))
    ]
    why = "; ".join(reasons[:4]) or "too few of the nodes and cards that suit it are in service"
    return f"There is no room then for {describe_request(wish.job.request)}: {why}."


def _later_starts(cluster: Cluster, wish: Booking) -> Iterator[float]:
    """Yield the later times at which room comes free, each rounded up to a whole second."""
    runs, calendar = cluster.capacity.runs, cluster.calendar
    times = {
        *(booking.end_s for job_id, booking in calendar.bookings.items() if job_id != wish.job.id),
        *(latest_end_s(runs[job_id]) for job_id in _holds(cluster, wish)),
        *(start_s for loan in calendar.loans.values() if not loan.owner for start_s, _ in loan.hours),
    }
    return map(
        math.ceil, sorted(at_s for at_s in times if wish.start_s < at_s < math.inf)[:_MOST_TIMES_TRIED]
    )
