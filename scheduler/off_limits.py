"""The room that a job must keep off, because it is booked or is its owner's before the job would be gone."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .model import Booking, Job, Loan, Running
from .node_arrays import CPU, FIRST_CARD, RAM, SLOTS, Flags, Floats, Ints, NodeArrays, millis

START_MARGIN_S = 5.0
"""Allowed for a job to get from its placement to its start, from which its time limit counts."""


class Booked(NamedTuple):
    """A booking with its place as arrays, which have a column for each of its nodes."""

    booking: Booking
    columns: Ints
    charges: Floats
    needs: Floats
    """The least room in which it can start."""


@dataclass(frozen=True, eq=False)
class OffLimits:
    """Compared by identity, as part of a job's constraints. `Calendar` makes each only once."""

    taken: Floats
    """To be subtracted from the room."""
    open: Flags
    """The nodes that may be used at all."""
    bookings: Sequence[Booked]
    loans: Mapping[int, Loan]
    """By node, the loans that close it or take some of its cards."""


def time_to_leave_s(job: Job) -> float:
    """Return how long after its placement a job is sure to be gone, if it is stopped where it may be."""
    return (0 if job.preemptible else job.time_limit_s or np.inf) + job.grace_s + START_MARGIN_S


def latest_end_s(run: Running) -> float:
    """Return when a job is sure to be gone if nobody stops it; infinite without a time limit."""
    return run.started_s + (run.job.time_limit_s or np.inf) + run.job.grace_s


def as_arrays(fleet: NodeArrays, booking: Booking) -> Booked | None:
    """Convert a booking's place. Return None if it has none, or if a node or card of it has gone."""
    parts = booking.allocations
    if not parts or any(part.node not in fleet.column for part in parts):
        return None
    columns = np.array([fleet.column[part.node] for part in parts], dtype=np.intp)
    charges = np.zeros((len(fleet.installed), len(parts)))
    needs = np.full_like(charges, -np.inf)
    for rank, (part, column) in enumerate(zip(parts, columns.tolist(), strict=True)):
        charges[[CPU, RAM, SLOTS], rank] = millis(part.cpus), part.ram_mb, 1
        for use in part.cards:
            if (at := fleet.position(column, use.index)) is None:
                return None
            free, vacancy, usable_mb = (
                FIRST_CARD + at,
                FIRST_CARD + fleet.width + at,
                fleet.usable[at, column],
            )
            charges[[free, vacancy], rank] = usable_mb + 1 if use.whole else use.reserved_mb, 1
            charges[RAM, rank] += fleet.unified[at, column] * min(charges[free, rank], usable_mb)
            needs[vacancy if use.whole else free, rank] = 0 if use.whole else use.reserved_mb
    needs[:FIRST_CARD] = charges[:FIRST_CARD]
    return Booked(booking, columns, charges, needs)


def peak(shape: tuple[int, ...], charged: Iterable[tuple[Booking, Ints, Floats]]) -> Floats:
    """Return the most of each resource that bookings hold at one moment. They come in order of start."""
    level, most = np.zeros(shape), np.zeros(shape)
    active: list[tuple[float, int, Ints, Floats]] = []
    for number, (booking, columns, charges) in enumerate(charged):
        while active and active[0][0] <= booking.start_s:
            _, _, freed, amounts = heapq.heappop(active)
            level[:, freed] -= amounts
        heapq.heappush(active, (booking.end_s, number, columns, charges))
        level[:, columns] += charges
        most[:, columns] = np.maximum(most[:, columns], level[:, columns])
    return most
