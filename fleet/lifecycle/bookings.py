"""Storing what a plan says of bookings, and telling their makers."""

import time
from typing import Any

import scheduler
from fleet.cluster import to_scheduler
from fleet.core.locking import exclusive
from fleet.jobs.models import Job
from fleet.lifecycle import jobs
from fleet.lifecycle.jobs import QUEUED, record

# An obstacle may come and go with a reading.
WARN_EVERY_S = 600


def as_stored(old: dict[str, Any], state: scheduler.BookingState) -> dict[str, Any]:
    """Return what to store for a booking. `told` is the obstacle that its maker last heard of, and when."""
    new, (told, told_s) = (
        old | to_scheduler.write_booking(state.booking, state.obstacle),
        old.get("told", ("", 0)),
    )
    if told != state.obstacle and time.time() > told_s + WARN_EVERY_S:
        new["told"] = [state.obstacle, time.time() if state.obstacle else 0]
    return new


def update(job_id: int, old: dict[str, Any], new: dict[str, Any], is_repacked: bool) -> None:
    """Store a booking's place and obstacle, unless the job has changed since `old` was read."""
    with exclusive():
        unchanged = Job.objects.filter(pk=job_id, state=QUEUED, paused=False)
        if unchanged.values_list("booking", flat=True).first() != old:
            return
        if new["place"] != old.get("place", []):
            purpose = "to free cards for jobs that wait" if is_repacked else "so as to start on time"
            moved = f"It was moved, {purpose}. " * bool(old.get("place"))
            record(
                job_id, jobs.BOOKED, moved + jobs.booked_on(new) if new["place"] else "It has lost its place."
            )
        if new["obstacle"] and new.get("told") != old.get("told"):
            jobs.warn_of_lateness(job_id, new)
        unchanged.update(booking=new)


def give_up_place(job_id: int) -> None:
    """Free the room of a paused booking. Once it is resumed, it gets whatever is free then."""
    with exclusive():
        if Job.objects.filter(pk=job_id, state=QUEUED, paused=True).update(booking={}):
            record(job_id, "notice", "Its cards are no longer kept for it, as it is paused.")


def lapse(job_id: int) -> None:
    """Fail a booking whose time is over though it never started."""
    with exclusive():
        if job := Job.objects.filter(pk=job_id, state=QUEUED).first():
            cause = "It was paused." if job.paused else job.booking.get("obstacle", "")
            detail = f"Its booked time passed before it got its cards. {cause}".strip()
            record(job_id, "warning", detail)
            jobs.refuse(job_id, detail)
