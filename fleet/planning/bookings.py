"""Making a booking, and checking that a job which is to run for longer keeps out of others' time."""

import time
from dataclasses import replace
from datetime import datetime

import scheduler
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.jobs.models import Job, Launch
from fleet.planning import snapshots
from gpufleet.errors import InvalidInput
from gpufleet.fields import MAX_ID
from gpufleet.states import JobState


class Clash(InvalidInput):
    """A booking that has no room at its time."""

    def __init__(self, problem: str, next_free: datetime | None) -> None:
        advice = (
            f"The next free slot begins at {next_free.isoformat()}."
            if next_free
            else "No later slot is free."
        )
        super().__init__(("start_at", f"{problem} {advice}"))
        self.next_free = next_free


def offer_for(job: Job) -> scheduler.BookingState:
    """Find a place for a booking, saved or not, or raise `Clash`. It stays free only under the lock."""
    now_s, start_at = time.time(), job.parsed.start_at
    assert start_at
    wish = replace(
        to_scheduler.job_of(job, to_scheduler.work_of(job)), id=job.pk or MAX_ID, held="It is booked."
    )
    snapshot = _without_queue(now_s, job.parsed.project)
    offer = scheduler.book(snapshot, to_scheduler.booking_of(wish, start_at, {}), now_s)
    if offer.booking is None:
        free_s = offer.next_free_s
        raise Clash(offer.problem, datetime.fromtimestamp(free_s, start_at.tzinfo) if free_s else None)
    return scheduler.BookingState(offer.booking, offer.problem)


def check_longer(job: Job, field: str, time_limit_s: float | None) -> None:
    """Raise `InvalidInput` if this limit would take a running job into a booking, or past its hours."""
    old_s = job.parsed.time_limit
    if old_s is None or (time_limit_s and time_limit_s <= old_s):
        return
    now_s, since = time.time(), job.limit_counts_from
    until_s = (since.timestamp() if since else now_s) + time_limit_s if time_limit_s else None
    # A shared base's room is charged to any one of its jobs.
    bases = Launch.objects.holding().filter(attempts__job=job).values("base_launch")
    sharers = Launch.objects.holding().filter(base_launch__in=bases).values_list("attempts__job", flat=True)
    snapshot = _without_queue(now_s, job.parsed.project)
    for job_id in {job.pk, *sharers} if snapshot.bookings or snapshot.loans else ():
        if problem := scheduler.overstay(snapshot, job_id, until_s, now_s):
            raise InvalidInput((field, f"{problem} Choose a shorter time."))


def _without_queue(now_s: float, project: str) -> scheduler.Snapshot:
    """Take a snapshot of the running jobs and the bookings, from the database as it is."""
    held = Job.objects.filter(state=JobState.QUEUED, booking__has_key="place").select_related("owner")
    bookings = tuple(
        to_scheduler.booking_of(to_scheduler.job_of(one, to_scheduler.work_of(one)), start_at, one.booking)
        for one in held
        if (start_at := one.parsed.start_at)
    )
    return replace(snapshots.shared().of_running(load_fleet(), now_s, project), bookings=bookings)
