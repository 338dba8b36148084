"""The room that is left on each node, and what each running job takes of it."""

import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from .model import JobId, Running
from .node_arrays import CPU, FIRST_CARD, RAM, SLOTS, Flags, Floats, Ints, NodeArrays, millis
from .ordering import aged_priority
from .run_times import END_INPUTS, end_inputs, expected_ends

# The rows of `Capacity.details`. All but the first three describe the part's job: PRIORITY is infinite unless
# it may be preempted, and the rows from STARTED on are its `end_inputs`.
_ORDER, _USED_RAM, _OVERUSED, PRIORITY, GPUS, NODES, STARTED, STOPPING = range(8)
_ROWS = STARTED + END_INPUTS


class Capacity:
    """The running jobs as arrays with a column for each *part*, which is one job's allocation on one node.

    A `node` of -1 marks an unused column. Ties between a node's parts go by job id, and then in the order of
    `add`. They never go by column, so an updated `Capacity` gives the same decisions as a new one.
    """

    def __init__(self, fleet: NodeArrays, running: Sequence[Running], now: float) -> None:
        self.fleet = fleet
        self.runs: dict[JobId, Running] = {}
        self.owners: list[JobId] = []
        self.node: Ints = np.empty(0, dtype=np.intp)
        self.charges = np.empty((len(fleet.installed), 0))
        self.details = np.empty((_ROWS, 0))
        self.ends = np.empty(0)
        """When each part should end: NaN until `expect_ends` or `set_end` fills it in."""
        self.empty = fleet.installed.copy()
        """The room if every one of our jobs ended."""
        self.room = fleet.installed.copy()
        self.overused = np.zeros(len(fleet.nodes), dtype=bool)
        """Nodes where a job uses more of a card than it reserved, so that the room there is a live figure."""
        self._parts: dict[JobId, list[int]] = {}
        self._unused: list[int] = []
        self._next_order = 0
        self.update((), running, range(len(fleet.nodes)), now)

    def copy(self) -> "Capacity":
        """Return a copy that a pass may change. Only the original may be given to `update`."""
        clone = copy.copy(self)
        for name in ("runs", "owners", "_parts", "_unused", "node", "charges", "details", "ends", "room"):
            setattr(clone, name, getattr(self, name).copy())
        return clone

    def update(
        self, removed: Iterable[JobId], added: Sequence[Running], nodes: Collection[int], now: float
    ) -> None:
        """Move on to a new snapshot, in which these jobs and the readings of these nodes have changed."""
        self._snapshot_s = now
        changed = np.zeros(len(self.fleet.nodes), dtype=bool)
        changed[list(nodes)] = True
        for job_id in removed:
            changed[self.node[self._parts[job_id]]] = True
            self.remove(job_id)
        if added:
            parts = self._read(added)
            changed[self.node[parts]] = True
        if changed.any():
            self._recount(changed)

    def add(self, run: Running, columns: Ints, charges: Floats) -> None:
        """Record a job that a pass has placed on these nodes."""
        parts = self._new_parts([run.job.id] * len(columns))
        self.runs[run.job.id], self._parts[run.job.id] = run, parts
        self.node[parts], self.charges[:, parts] = columns, charges
        self.room[:, columns] -= charges
        self._describe([run], parts)

    def remove(self, job_id: JobId) -> Running:
        for part in self._parts.pop(job_id):
            self.room[:, self.node[part]] += self.charges[:, part]
            self.node[part] = -1
            self._unused.append(part)
        return self.runs.pop(job_id)

    def mark_stopping(self, job_id: JobId) -> None:
        self.runs[job_id] = replace(self.runs[job_id], stopping=True)
        self._describe([self.runs[job_id]], self._parts[job_id])

    def parts_of(self, job_ids: Iterable[JobId]) -> Ints:
        return np.array([part for job_id in job_ids for part in self._parts[job_id]], dtype=np.intp)

    def parts_on(self, nodes: Flags) -> Ints:
        """Return the parts on these nodes, in the order that breaks ties."""
        parts = np.flatnonzero(self.node >= 0)
        return self.in_order(parts[nodes[self.node[parts]]])

    def in_order(self, parts: Ints) -> Ints:
        """Sort parts into the order that breaks ties."""
        return np.asarray(parts[self.details[_ORDER, parts].argsort(kind="stable")])

    def held_by(self, parts: Ints) -> Floats:
        """Return the room that these parts take."""
        nodes, count = self.node[parts], len(self.fleet.nodes)
        return np.array([np.bincount(nodes, row, count) for row in self.charges.take(parts, 1)], dtype=float)

    def set_end(self, job_id: JobId, end_s: float) -> None:
        self.ends[self._parts[job_id]] = end_s

    def expect_ends(self, parts: Ints, now: float) -> Floats:
        """Return when these parts should end, always after `now`. An end is kept until it has passed."""
        unknown = parts[~(self.ends[parts] > now)]
        if len(unknown):
            self.ends[unknown] = expected_ends(self.details[STARTED:].take(unknown, 1), self._snapshot_s, now)
        return self.ends[parts]

    def speed_of(self, job_id: JobId) -> float | None:
        """Return the speed of the job's slowest card, or None if it has no card."""
        parts = self._parts[job_id]
        speeds = self.fleet.speed[:, self.node[parts]][self.charges[self.fleet.vacancy][:, parts] > 0]
        return float(speeds.min()) if len(speeds) else None

    def _recount(self, nodes: Flags) -> None:
        """Work out the room on these nodes again, from their readings and their parts."""
        columns, count = np.flatnonzero(nodes), len(nodes)
        parts = np.array(sorted(self.parts_on(nodes).tolist(), key=self.owners.__getitem__), dtype=np.intp)
        self.details[_ORDER, parts] = np.arange(-len(parts), 0)
        used_ram_mb, overused = (
            np.bincount(self.node[parts], self.details[row, parts], count)[columns].astype(float)
            for row in (_USED_RAM, _OVERUSED)
        )
        self.empty[:, columns] = self.fleet.room_without_jobs(columns, used_ram_mb)
        self.overused[columns] = overused > 0
        self.room[:, columns] = self.empty[:, columns] - self.held_by(parts)[:, columns]

    def _new_parts(self, owners: list[JobId]) -> list[int]:
        """Take an unused column for each of these jobs, growing the arrays if there are too few."""
        if len(self._unused) < len(owners):
            self._grow(len(owners) + max(len(self.node) // 8, 16))
        parts = [self._unused.pop() for _ in owners]
        for part, owner in zip(parts, owners, strict=True):
            self.owners[part] = owner
        self.ends[parts] = np.nan
        self.details[_ORDER, parts] = np.arange(len(parts)) + self._next_order
        self._next_order += len(parts)
        return parts

    def _grow(self, more: int) -> None:
        have = len(self.node)
        self.node = np.concatenate([self.node, np.full(more, -1)])
        self.ends = np.concatenate([self.ends, np.full(more, np.nan)])
        self.charges = np.concatenate([self.charges, np.zeros((len(self.charges), more))], axis=1)
        self.details = np.concatenate([self.details, np.zeros((_ROWS, more))], axis=1)
        self.owners += [""] * more
        self._unused += range(have + more - 1, have - 1, -1)

    def _describe(self, runs: Iterable[Running], parts: list[int]) -> None:
        """Fill in the rows of `details` that describe these jobs, whose parts are `parts`, in order."""
        settings = self.fleet.settings
        values: list[float] = []
        for run in runs:
            job, priority = run.job, np.inf
            if job.preemptible and settings.preemption and not run.stopping:
                # A job keeps the points that it gained by ageing, or it would be preempted as it starts.
                priority = aged_priority(job, run.started_s, settings)
            speed = (
                self.speed_of(job.id) if job.estimate and job.estimate.speed and not run.remaining else None
            )
            row = (priority, job.request.gpus, len(run.allocations), *end_inputs(run, speed))
            values += row * len(self._parts[job.id])
        self.details[PRIORITY:, parts] = np.array(values, dtype=float).reshape(-1, _ROWS - PRIORITY).T

    def _read(self, running: Sequence[Running]) -> list[int]:
        """Record jobs from a snapshot and return their parts. Unknown nodes and cards are left out."""
        fleet = self.fleet
        owners: list[JobId] = []
        hosts: list[float] = []
        cards: list[int] = []
        for run in running:
            self.runs[run.job.id], self._parts[run.job.id] = run, []
            for held in run.allocations:
                column = fleet.column.get(held.node)
                if column is None:
                    continue
                for use in held.cards:
                    at = fleet.position(column, use.index)
                    if at is not None:
                        cards += (len(owners), at, use.reserved_mb, use.used_mb, use.whole)
                hosts += (column, millis(held.cpus), held.ram_mb, held.ram_used_mb)
                owners.append(run.job.id)
        parts = self._new_parts(owners)
        for part, owner in zip(parts, owners, strict=True):
            self._parts[owner].append(part)
        self._charge(parts, np.array(hosts, dtype=float), np.array(cards, dtype=np.intp))
        self._describe(running, parts)
        return parts

    def _charge(self, parts: list[int], hosts: Floats, cards: Ints) -> None:
        """Fill in each part's node, charge and live use, from the flat lists that `_read` collects."""
        fleet, count = self.fleet, len(parts)
        columns, cpu, ram_mb, ram_used_mb = hosts.reshape(-1, 4).T
        part, at, reserved_mb, used_mb, whole = cards.reshape(-1, 5).T
        node = columns.astype(np.intp)
        usable_mb, unified = fleet.usable[at, node[part]], fleet.unified[at, node[part]]
        taken_mb = np.maximum(np.where(whole, usable_mb, reserved_mb), used_mb)
        charges = np.zeros((len(fleet.installed), count))
        charges[CPU], charges[SLOTS] = cpu, 1
        charges[RAM] = np.maximum(ram_mb, ram_used_mb) + np.bincount(part, taken_mb * unified, count)
        charges[FIRST_CARD + at, part] = np.where(whole, usable_mb + 1, taken_mb)
        charges[FIRST_CARD + fleet.width + at, part] = 1
        self.node[parts], self.charges[:, parts] = node, charges
        self.details[_USED_RAM, parts] = ram_used_mb + np.bincount(part, used_mb * unified, count)
        self.details[_OVERUSED, parts] = np.bincount(part, used_mb > reserved_mb, count)


def release_in_order(capacity: Capacity, room: Floats, parts: Ints, key: Floats) -> tuple[Ints, Floats]:
    """Sort parts by node and `key`; return them, and the node's room once each and those before it end."""
    parts = parts[np.lexsort((key, capacity.node[parts]))]
    nodes, charges = capacity.node[parts], capacity.charges.take(parts, 1)
    freed = charges.cumsum(axis=1)
    return parts, room.take(nodes, 1) + freed - (freed - charges).take(np.searchsorted(nodes, nodes), 1)
