"""What is promised ahead: bookings, and the hours in which borrowed nodes are lent."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter

import numpy as np

from .model import Booking, Job, JobId, Loan
from .node_arrays import FIRST_CARD, UNLIMITED, Floats, NodeArrays
from .off_limits import Booked, OffLimits, as_arrays, peak, time_to_leave_s
from .run_times import longest_run_s

_MOST_KEPT = 512


def lent_until_s(loan: Loan, at_s: float) -> float:
    """Return when the lending hours that include this time end; the time itself if none do."""
    return next((end_s for start_s, end_s in loan.hours if start_s <= at_s < end_s), at_s)


class Calendar:
    """A snapshot's bookings and loans. It never changes: `replacing` makes another."""

    def __init__(self, fleet: NodeArrays, bookings: Iterable[Booking], loans: Iterable[Loan]) -> None:
        self.fleet = fleet
        self.loans = {fleet.column[loan.node]: loan for loan in loans if loan.node in fleet.column}
        self._nodes_of: dict[str, set[str]] = {}
        for loan in self.loans.values():
            if loan.owner:
                self._nodes_of.setdefault(loan.owner, set()).add(loan.node)
        self.owners = frozenset(self._nodes_of)
        self._set({booking.job.id: (booking, as_arrays(fleet, booking)) for booking in bookings})

    def _set(self, entries: dict[JobId, tuple[Booking, Booked | None]]) -> None:
        self._entries = dict(sorted(entries.items(), key=lambda entry: (entry[1][0].start_s, entry[0])))
        self.bookings = {job_id: booking for job_id, (booking, _) in self._entries.items()}
        """In order of start, with those that have no place."""
        self.booked = {job_id: booked for job_id, (_, booked) in self._entries.items() if booked}
        self.starts_s = [booked.booking.start_s for booked in self.booked.values()]
        self._known: dict[object, OffLimits] = {}

    def __bool__(self) -> bool:
        return bool(self.bookings or self.loans)

    def nodes_of(self, user: str) -> Collection[str]:
        """Return the names of the nodes that a user owns."""
        return self._nodes_of.get(user, ())

    def replacing(self, job_id: JobId, booking: Booking | None) -> "Calendar":
        """Return a calendar in which this job has another booking, or none."""
        entries = {key: entry for key, entry in self._entries.items() if key != job_id}
        if booking:
            entries[job_id] = booking, as_arrays(self.fleet, booking)
        changed = Calendar(self.fleet, (), self.loans.values())
        changed._set(entries)
        return changed

    def others_during(self, booking: Booking, until_s: float) -> list[Booked]:
        """Return the other bookings that hold room at some time from this one's start to before `until_s`."""
        return [
            booked
            for job_id, booked in self.booked.items()
            if booked.booking.start_s < until_s
            and booked.booking.end_s > booking.start_s
            and job_id != booking.job.id
        ]

    def peak_of(self, bookings: Iterable[Booked]) -> Floats:
        return peak(self.fleet.installed.shape, (booked[:3] for booked in bookings))

    def off_limits(
        self, bookings: int, closed: tuple[int, ...], claimed: tuple[tuple[int, int], ...]
    ) -> OffLimits | None:
        """Describe the first `bookings` bookings, some closed nodes and some claimed cards as off limits."""
        key = bookings, closed, claimed
        if any(key) and key not in self._known:
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            fleet, booked = self.fleet, list(self.booked.values())[:bookings]
            taken, is_open = self.peak_of(booked), np.ones(len(fleet.nodes), dtype=bool)
            is_open[list(closed)] = False
            for column, at in claimed:
                taken[[FIRST_CARD + at, FIRST_CARD + fleet.width + at], column] += UNLIMITED
            loans = {column: self.loans[column] for column in (*closed, *(column for column, _ in claimed))}
            self._known[key] = OffLimits(taken, is_open, booked, loans)
        return self._known.get(key)

    def changes_s(self, now: float) -> Iterator[float]:
        """Yield the later times at which room is booked or comes free, though no job starts or ends."""
        times = [at_s for one in self.bookings.values() for at_s in attrgetter("start_s", "end_s")(one)]
        for loan in self.loans.values():
            times += next((span for span in loan.hours if span[1] > now), ())
            times += [until_s for _, until_s in loan.claimed]
        return (at_s for at_s in times if now < at_s < math.inf)


class Outlook:
    """The calendar as one pass sees it: what is off limits for each job that would start now."""

    def __init__(self, calendar: Calendar, now: float) -> None:
        self._calendar, self._now = calendar, now
        self.lent_until_s = {column: lent_until_s(loan, now) for column, loan in calendar.loans.items()}
        self.claimed = tuple(
            (column, at)
            for column, loan in calendar.loans.items()
            for index, until_s in loan.claimed
            if until_s > now and (at := calendar.fleet.position(column, index)) is not None
        )
        """The cards that their owners are using, as node and position."""
        self._edges_s = sorted([*calendar.starts_s, *self.lent_until_s.values()])
        self._known: dict[tuple[int, str, bool], OffLimits | None] = {}

    def for_job(self, job: Job) -> OffLimits | None:
        """Return the room that the job can't have, as it might not be gone in time."""
        return self._until(self._now + time_to_leave_s(job), job, False) if self._edges_s else None

    def undisturbed(self, job: Job) -> OffLimits | None:
        """Return the room that the job had better avoid, as it is likely to be stopped there."""
        if not self._edges_s:
            return None
        run_s = longest_run_s(job, None) if job.preemptible else 0
        return self._until(self._now + time_to_leave_s(job) + run_s, job, not job.preemptible)

    def no_better_above_s(self, job: Job) -> float:
        """Return the `time_to_leave_s` above which another job has at least as much off limits as this."""
        passed = bisect_left(self._edges_s, self._now + time_to_leave_s(job)) if self._edges_s else 0
        return self._edges_s[passed - 1] - self._now if passed else -math.inf

    def _until(self, until_s: float, job: Job, shuns_owned: bool) -> OffLimits | None:
        calendar = self._calendar
        owner = job.user if job.user in calendar.owners else ""
        key = bisect_left(self._edges_s, until_s), owner, shuns_owned
        if key not in self._known:
            borrowed = {at: loan for at, loan in calendar.loans.items() if not owner or loan.owner != owner}
            self._known[key] = calendar.off_limits(
                bisect_left(calendar.starts_s, until_s),
                tuple(
                    column
                    for column, loan in borrowed.items()
                    if self.lent_until_s[column] < until_s or (shuns_owned and loan.owner)
                ),
                tuple(card for card in self.claimed if card[0] in borrowed),
            )
        return self._known[key]
