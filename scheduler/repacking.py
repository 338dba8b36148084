"""Moving bookings onto fewer cards. Each card with a booking ahead is closed to jobs without a time limit."""

import copy
from dataclasses import replace

import numpy as np

from .booking import place
from .calendar import Calendar
from .cluster import Cluster
from .due_bookings import review
from .model import Booking, Snapshot
from .node_arrays import Flags
from .off_limits import Booked

REPACK_EVERY_S = 900.0
"""How often the server and the simulator try, while jobs wait."""
_SETTLED_S = 900.0


def repacked(snapshot: Snapshot, now: float) -> tuple[Booking, ...]:
    """Return the snapshot's bookings, in other places if that frees cards. Store all of the moves or none."""
    cluster = Cluster(replace(snapshot, queued=()), now)
    review(cluster, now)
    repack(cluster, now)
    return tuple(cluster.calendar.bookings.values())


def repack(cluster: Cluster, now: float) -> None:
    """Place the sure bookings afresh, the largest first, and keep the result if fewer cards stand idle.

    Each stays sure, and on cards of the same kind. One that is about to start stays where it is.
    """
    calendar, fleet = cluster.calendar, cluster.fleet
    movable = {
        job_id: booked
        for job_id, booked in calendar.booked.items()
        if job_id in cluster.sure_bookings and booked.booking.start_s > now + _SETTLED_S
    }
    if not movable or not (before := _idle_cards(cluster)):
        return
    trial = copy.copy(cluster)
    staying = (one for job_id, one in calendar.bookings.items() if job_id not in movable)
    trial.calendar = Calendar(fleet, staying, calendar.loans.values())
    for old in sorted(movable.values(), key=lambda booked: -booked.booking.job.request.gpus):
        new = place(trial, old.booking, now, only_sure=True, within=_nodes_like(cluster, old))
        if new is None or _kinds(cluster, new) != _kinds(cluster, old):
            return
        trial.calendar = trial.calendar.replacing(old.booking.job.id, new.booking)
        if _idle_cards(trial) >= before:
            return
    cluster.calendar = trial.calendar


def _idle_cards(cluster: Cluster) -> int:
    """Count the cards that hold no job and have a booking ahead."""
    vacancy, has_booking = cluster.fleet.vacancy, np.zeros(cluster.fleet.kind.shape, dtype=bool)
    for booked in cluster.calendar.booked.values():
        has_booking[:, booked.columns] |= booked.charges[vacancy] > 0
    return int(np.count_nonzero(has_booking & (cluster.capacity.room[vacancy] >= 0)))


def _kinds(cluster: Cluster, booked: Booked) -> list[int]:
    return sorted(cluster.fleet.kind[:, booked.columns][booked.charges[cluster.fleet.vacancy] > 0].tolist())


def _nodes_like(cluster: Cluster, booked: Booked) -> Flags:
    """Return a booking's own nodes, and the others with its kind of card that are not borrowed."""
    alike: Flags = np.asarray(np.isin(cluster.fleet.kind, _kinds(cluster, booked)).any(axis=0))
    alike[list(cluster.calendar.loans)] = False
    alike[booked.columns] = True
    return alike
