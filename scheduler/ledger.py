"""Who holds what: the room that is left, and each running job's charge."""

import copy
import math
from collections.abc import Iterable

import numpy as np

from .fleet import CPU, FIRST_CARD, RAM, SLOTS, Flags, Fleet, Floats, Ints, millis
from .model import Estimate, Job, JobId, Running

# With nothing to go on, a job is guessed to run as long again as it has, and at least this long.
UNKNOWN_RUN_S = 600.0


def scaled(seconds: float, estimate: Estimate, speed: float | None) -> float:
    """Part of an estimate, on a card of this speed."""
    return seconds * estimate.speed / speed if estimate.speed and speed else seconds


class Ledger:
    """A *part* is one job on one node. Parts are the columns of `charges`; a node of -1 marks a spare one."""

    def __init__(self, fleet: Fleet, running: Iterable[Running], now: float) -> None:
        self.fleet = fleet
        self.runs = {run.job.id: run for run in running}
        self.owners: list[JobId] = []
        self._parts: dict[JobId, range | list[int]] = {}
        self._spare: list[int] = []
        self._overdrawn: list[int] = []
        self.node, self.charges, used_ram_mb = self._read(self.runs.values())
        self.ends = np.full(len(self.node), np.nan)
        """When each part should end. Filled on first use by `expect_ends`: many passes never ask."""
        self._known_at = now
        self.empty = fleet.room_without_us()
        """The room if every one of our jobs ended."""
        available = [np.inf if n.ram_available_mb is None else n.ram_available_mb for n in fleet.nodes]
        ours = np.bincount(self.node, used_ram_mb, len(fleet.nodes))
        self.empty[RAM] = np.minimum(self.empty[RAM], available + ours)
        self.overdrawn = np.zeros(len(fleet.nodes), dtype=bool)
        """Nodes where a job uses more of a card than it reserved, so that the room there is a live figure."""
        self.overdrawn[self._overdrawn] = True
        self.room = self.empty - self.total(np.arange(len(self.node)))

    def copy(self) -> "Ledger":
        twin = copy.copy(self)
        for name in ("runs", "owners", "_parts", "_spare", "node", "charges", "ends", "room"):
            setattr(twin, name, getattr(self, name).copy())
        return twin

    def parts_of(self, job_id: JobId) -> list[int]:
        return list(self._parts[job_id])

    def parts_on(self, nodes: Flags) -> Ints:
        return np.flatnonzero(nodes[self.node] & (self.node >= 0)) if len(nodes) else self.node[:0]

    def total(self, parts: Ints) -> Floats:
        """The room that these parts hold."""
        nodes, count = self.node[parts], len(self.fleet.nodes)
        return np.array([np.bincount(nodes, row, count) for row in self.charges[:, parts]], dtype=float)

    def add(self, run: Running, columns: Ints, charges: Floats) -> None:
        while len(self._spare) < len(columns):
            self._grow()
        parts = [self._spare.pop() for _ in columns]
        self.runs[run.job.id], self._parts[run.job.id] = run, parts
        for at, (part, column) in enumerate(zip(parts, columns.tolist(), strict=True)):
            self.owners[part], self.node[part], self.ends[part] = run.job.id, column, np.nan
            self.charges[:, part] = charges[:, at]
            self.room[:, column] -= charges[:, at]

    def remove(self, job_id: JobId) -> Running:
        for part in self._parts.pop(job_id):
            self.room[:, self.node[part]] += self.charges[:, part]
            self.node[part] = -1
            self._spare.append(part)
        return self.runs.pop(job_id)

    def set_end(self, job_id: JobId, end_s: float) -> None:
        self.ends[self.parts_of(job_id)] = end_s

    def expect_ends(self, parts: Ints, now: float) -> Floats:
        """When these parts should end; always after `now`."""
        unknown = parts[~(self.ends[parts] > now)]
        self.ends[unknown] = [self._end(self.runs[self.owners[part]], now) for part in unknown.tolist()]
        return self.ends[parts]

    def speed_of(self, job_id: JobId) -> float | None:
        """The speed of the job's slowest card."""
        parts = self.parts_of(job_id)
        speeds = self.fleet.speed[:, self.node[parts]][self.charges[self.fleet.vacancy][:, parts] > 0]
        return float(speeds.min()) if len(speeds) else None

    def _end(self, run: Running, now: float) -> float:
        job = run.job
        end_s = -np.inf
        if run.stopping:
            end_s = now + 1
        elif run.remaining:
            end_s = self._known_at + run.remaining.p50_s
        elif job.estimate:
            speed = self.speed_of(job.id) if job.estimate.speed else None
            end_s = run.started_s + scaled(job.estimate.p50_s, job.estimate, speed)
        limit_s = run.started_s + (job.time_limit_s or np.inf)
        if end_s <= now:
            trust_limit = job.time_limit_s and not job.estimate
            end_s = limit_s if trust_limit else now + max(now - run.started_s, UNKNOWN_RUN_S)
        return max(min(end_s, limit_s), now + 1)

    def _grow(self) -> None:
        have = len(self.node)
        more = max(have // 2, 16)
        self.node = np.concatenate([self.node, np.full(more, -1)])
        self.ends = np.concatenate([self.ends, np.full(more, np.nan)])
        self.charges = np.concatenate([self.charges, np.zeros((len(self.charges), more))], axis=1)
        self.owners += [""] * more
        self._spare += range(have + more - 1, have - 1, -1)

    def _read(self, running: Iterable[Running]) -> tuple[Ints, Floats, Floats]:
        """Each part's node, its charge, and the RAM that it is known to use already."""
        fleet, owners = self.fleet, self.owners
        hosts: list[float] = []
        cards: list[int] = []
        for run in running:
            first = len(owners)
            for held in run.allocations:
                column = fleet.column.get(held.node)
                if column is None:
                    continue
                for use in held.cards:
                    at = fleet.position(column, use.index)
                    if at is not None:
                        cards += (len(owners), at, use.reserved_mb, use.used_mb, use.whole)
                        if use.used_mb > use.reserved_mb:
                            self._overdrawn.append(column)
                hosts += (column, millis(held.cpus), held.ram_mb, held.ram_used_mb)
                owners.append(run.job.id)
            self._parts[run.job.id] = range(first, len(owners))
        return _tabulate(fleet, np.array(hosts, dtype=float), np.array(cards, dtype=np.intp))


def _tabulate(fleet: Fleet, hosts: Floats, cards: Ints) -> tuple[Ints, Floats, Floats]:
    columns, cpu, ram_mb, ram_used_mb = hosts.reshape(-1, 4).T
    part, at, reserved_mb, used_mb, whole = cards.reshape(-1, 5).T
    node = columns.astype(np.intp)
    usable_mb, unified = fleet.usable[at, node[part]], fleet.unified[at, node[part]]
    taken_mb = np.maximum(np.where(whole, usable_mb, reserved_mb), used_mb)
    charges = np.zeros((len(fleet.capacity), len(node)))
    charges[CPU], charges[SLOTS] = cpu, 1
    charges[RAM] = np.maximum(ram_mb, ram_used_mb) + np.bincount(part, taken_mb * unified, len(node))
    charges[FIRST_CARD + at, part] = np.where(whole, usable_mb + 1, taken_mb)
    charges[FIRST_CARD + fleet.width + at, part] = 1
    return node, charges, ram_used_mb + np.bincount(part, used_mb * unified, len(node))


def longest_run_s(job: Job, speed: float | None) -> float:
    """How long the job runs at most, as far as we dare count on: its p90, or its limit if that is less."""
    estimate, limit_s = job.estimate, job.time_limit_s or math.inf
    likely_s = scaled(estimate.p90_s, estimate, speed) if estimate else math.inf
    return likely_s if likely_s < limit_s else limit_s


def release_in_turn(ledger: Ledger, room: Floats, parts: Ints, key: Floats) -> tuple[Ints, Floats]:
    """The parts by node and then by `key`, and each one's node's room once it and those before it end."""
    parts = parts[np.lexsort((key, ledger.node[parts]))]
    nodes, charges = ledger.node[parts], ledger.charges[:, parts]
    freed = charges.cumsum(axis=1)
    return parts, room[:, nodes] + freed - (freed - charges)[:, np.searchsorted(nodes, nodes)]
