"""Keeping each booking in a place that will be clear, and starting those that are due."""

from collections.abc import Iterator
from dataclasses import replace

from .booking import may_keep, place, refusal
from .cluster import Cluster
from .eviction import way_of
from .model import Booking, JobId, Running
from .off_limits import Booked
from .quotas import held_in, total

_LATE_S = 15.0


def review(cluster: Cluster, now: float) -> dict[JobId, str]:
    """Move each booking that is in doubt to a sure place, if there is one. Return the others' obstacles."""
    obstacles = {}
    for job_id, booking in cluster.calendar.bookings.items():
        if booking.end_s <= now:
            cluster.calendar = cluster.calendar.replacing(job_id, None)
        elif job_id not in cluster.sure_bookings:
            if obstacle := _mend(cluster, booking, now):
                obstacles[job_id] = obstacle
            else:
                cluster.sure_bookings |= {job_id}
    return obstacles


def _mend(cluster: Cluster, booking: Booking, now: float) -> str:
    booked = cluster.calendar.booked.get(booking.job.id)
    if booked and not may_keep(cluster, booked):
        booking, booked = replace(booking, allocations=()), None
        cluster.calendar = cluster.calendar.replacing(booking.job.id, booking)
    obstacle = way_of(cluster, booked).obstacle if booked else ""
    if booked and not obstacle and now > booking.start_s + _LATE_S and not _is_clear(cluster, booked):
        obstacle = "The jobs that were in its place are still stopping."
    if booked and not obstacle:
        return ""
    # A late booking is judged by who is there now.
    wish = replace(booking, start_s=max(booking.start_s, now))
    better = place(cluster, wish, now, only_sure=booked is not None)
    if better is None:
        return obstacle or refusal(cluster, wish)
    better = better._replace(booking=replace(better.booking, start_s=booking.start_s))
    if (remaining := way_of(cluster, better).obstacle) and booked:
        return obstacle
    cluster.calendar = cluster.calendar.replacing(booking.job.id, better.booking)
    return remaining


def due(cluster: Cluster, now: float) -> Iterator[tuple[Running, Booked]]:
    """Yield each booking that can start now. The caller takes its room before asking for the next."""
    for job_id, booked in cluster.calendar.booked.items():
        booking = booked.booking
        if booking.start_s > now:
            break
        if job_id in cluster.queue.jobs and _is_clear(cluster, booked):
            job = replace(booking.job, held="", time_limit_s=booking.end_s - now)
            yield Running(job, booking.allocations, now), booked


def _is_clear(cluster: Cluster, booked: Booked) -> bool:
    fleet, capacity, booking = cluster.fleet, cluster.capacity, booked.booking
    if not (capacity.room[:, booked.columns] >= booked.needs).all():
        return False
    for account in cluster.accounts.of(booking.job):
        own = (run for run in capacity.runs.values() if account in cluster.accounts.of(run.job))
        held = total(held_in(fleet, run.allocations) for run in own)
        if account.exceeded(held, held_in(fleet, booking.allocations)):
            return False
    return not way_of(cluster, booked).obstacle
