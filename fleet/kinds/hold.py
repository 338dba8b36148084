"""A hold, which keeps cards for its owner to use by hand. With `start_at` it is a booking."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.utils import timezone

import scheduler
from fleet.cluster import to_scheduler
from fleet.core.errors import NotAllowed
from fleet.inventory.models import Gpu
from fleet.jobs.kind import JobKind, Sized
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import with_jobs
from fleet.lifecycle import permissions
from fleet.lifecycle.bookings import as_stored
from fleet.planning import bookings
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec
from gpufleet.states import JobState
from gpufleet.units import show_duration

# A booking for "now" is a moment old when it arrives, and a clock may be a little wrong.
_JUST_PAST = timedelta(minutes=2)


class Kind(JobKind):
    runs_code, name_is_public, notify_on = False, True, ("started",)
    keeps_workdir, is_open_ended = False, True

    def default_name(self, spec: JobSpec) -> str:
        return "booked" if spec.start_at else "held by hand"

    def check(self, job: Job) -> None:
        permissions.check_time_held(job.owner, "time_limit", job.parsed.time_limit or 0)
        start_at, end_at, now = job.parsed.start_at, job.parsed.booked_until, timezone.now()
        if not (start_at and end_at):
            return
        if end_at <= now:
            raise InvalidInput(("start_at", f"{start_at.isoformat()} is in the past; give a later time"))
        if start_at > now + timedelta(seconds=settings.BOOK_AHEAD_S) and not job.owner.is_superuser:
            most = show_duration(settings.BOOK_AHEAD_S)
            raise NotAllowed(
                ("start_at", f"may be {most} ahead at most; book nearer the time, or ask an admin")
            )
        if job.pk:  # It is being retried, and the planner will give it its place.
            bookings.offer_for(job)

    def size(self, job: Job, asked: Sized) -> Sized:
        if (start_at := job.parsed.start_at) and start_at < timezone.now() - _JUST_PAST:
            asked.notes.append("start_at: is in the past, so only the rest of the booked time is held.")
        return asked

    def before_saving(self, job: Job) -> None:
        """Give a booking its place. One that is being edited keeps it, if it asks for the same."""
        if not job.parsed.booked_until:
            return
        old = Job.objects.filter(pk=job.pk).first() if job.pk else None
        if old and _asked(old) == _asked(job):
            job.booking = old.booking
        else:
            job.booking = as_stored({}, bookings.offer_for(job))

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return ("hold:",), None

    def time_left(self, time_limit_s: float | None, elapsed_s: float) -> scheduler.Estimate:
        left_s = max(1, (time_limit_s or 0) - elapsed_s)
        return scheduler.Estimate(left_s, left_s, "its expiry, unless it is released or extended")

    def api_fields(self, jobs: Sequence[Job], gpus: Mapping[int, list[Gpu]]) -> dict[int, dict[str, Any]]:
        running = Launch.objects.filter(attempts__job__in=jobs, attempts__state=JobState.RUNNING)
        launches = with_jobs("node", pk=list(running.values_list("pk", flat=True)))
        started = [launch for launch in launches if launch.attempt.started_at]
        held = {launch.job.pk: _show(launch, gpus.get(launch.job.pk, [])) for launch in started}
        return {job.pk: {"hold": held.get(job.pk), "booking": _show_booking(job)} for job in jobs}


def _asked(job: Job) -> object:
    spec = job.parsed
    return spec.start_at, spec.time_limit, spec.project, to_scheduler.read_request(job.request)


def _show_booking(job: Job) -> schemas.Booking | None:
    if not (job.parsed.start_at and job.parsed.booked_until):
        return None
    node, cards, *_ = (job.booking.get("place") or [(None, [])])[0]
    return schemas.Booking(
        start_at=job.parsed.start_at,
        end_at=job.parsed.booked_until,
        node=node,
        gpus=[index for index, *_ in cards],
        warning=job.booking.get("obstacle", "") if job.state == JobState.QUEUED else "",
    )


def _show(launch: Launch, gpus: list[Gpu]) -> schemas.Hold:
    idle = [since for gpu in gpus if (since := gpu.long_idle_since)]
    renamed = {card["uuid"]: card.get("cuda_name") for card in launch.node.reading.get("cards") or ()}
    devices = ",".join(
        renamed.get(gpu.uuid) or (gpu.uuid if gpu.mig_parent else str(gpu.index)) for gpu in gpus
    )
    return schemas.Hold(
        node=launch.node.name,
        address=launch.node.host or launch.node.facts.get("hostname", ""),
        variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": devices},
        expires_at=launch.attempt.deadline,
        idle_since=max(idle) if idle and len(idle) == len(gpus) else None,
    )
