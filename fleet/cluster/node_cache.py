"""Reading the fleet. Each process keeps what it has read, and reads a node again once that has changed."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import prefetch_related_objects

import scheduler
from fleet.cluster import intervals
from fleet.cluster.node_state import CardView, NodeView
from fleet.core import locking, sql
from fleet.inventory import datasets, invalidation
from fleet.inventory.models import CardSpeed, Gpu, Node
from fleet.jobs.models import Launch, Reservation
from fleet.jobs.models.launches import HOLDING, with_jobs
from gpufleet import wire

# A row that was changed by hand shows after this long, or up to twice that.
KEEP_S = 300
# Otherwise a process that reads a few nodes at a time would come to hold them all.
DROP_UNUSED_AFTER_S = 30


@dataclass
class _Holdings:
    """All of a node but its reading."""

    revision: int
    expires_s: float
    datasets: set[str]
    gpus: list[tuple[Gpu, float]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    reservations: dict[int, list[Reservation]] = field(default_factory=lambda: defaultdict(list))


class _Kept(NamedTuple):
    holdings: _Holdings
    view: NodeView
    read_s: float


_kept: dict[int, _Kept] = {}
_used_s: dict[int, float] = {}
# Requests that come together would each read the same nodes.
_reading = threading.Lock()


def load_fleet(*, fresh: bool = False, **which: Any) -> list[NodeView]:
    """Read the nodes that meet `which`, a condition as in `fleet.core.sql`; by default all not retired.

    Unless `fresh`, readings may lag in a large fleet.
    The views are shared, and must not be changed. Under the lock they are the caller's own, to book on.
    """
    which = which or {"retired_at": None}
    if locking.is_held():
        found = _read(sql.select(Node, **which), invalidation.touched())
        return _by_name([one.view for one in found.values()])
    lag_s = 0 if fresh else intervals.list_lag_s()
    with _reading:
        stamps, now_s = sql.values(Node, "pk", "revision", "last_seen_at", **which), time.monotonic()
        stale = [pk for pk, *stamp in stamps if not _is_current(pk, stamp, now_s, lag_s)]
        _kept.update(_read(sql.select(Node, pk=stale), ()))
        found_now = [pk for pk, *_ in stamps if pk in _kept]
        _used_s.update(dict.fromkeys(found_now, now_s))
        for pk in [pk for pk, used_s in _used_s.items() if now_s > used_s + DROP_UNUSED_AFTER_S]:
            del _kept[pk], _used_s[pk]
        return _by_name([_kept[pk].view for pk in found_now])


def load_node(node: Node) -> NodeView:
    return load_fleet(fresh=True, pk=node.pk)[0]


def forget() -> None:
    """Empty the cache, for tests that put one database in the place of another."""
    _kept.clear()
    _used_s.clear()


def _by_name(views: list[NodeView]) -> list[NodeView]:
    return sorted(views, key=lambda view: view.node.name)


def _is_current(pk: int, stamp: list[Any], now_s: float, lag_s: float) -> bool:
    kept = _kept.get(pk)
    return bool(
        kept
        and now_s < kept.holdings.expires_s
        and kept.view.node.revision == stamp[0]
        # Spread out, so that no one caller has to read them all.
        and (kept.view.node.last_seen_at == stamp[1] or now_s < kept.read_s + lag_s * (1 - pk % 50 / 100))
    )


def _read(nodes: list[Node], touched: Collection[int]) -> dict[int, _Kept]:
    now_s = time.monotonic()
    holdings = {
        node.pk: kept.holdings
        for node in nodes
        if (kept := _kept.get(node.pk))
        and kept.holdings.revision == node.revision
        and now_s < kept.holdings.expires_s
        and node.pk not in touched
    }
    if changed := [node for node in nodes if node.pk not in holdings]:
        holdings |= _read_holdings(changed, now_s)
    return {node.pk: _Kept(holdings[node.pk], _view(node, holdings[node.pk]), now_s) for node in nodes}


def _read_holdings(nodes: list[Node], now_s: float) -> dict[int, _Holdings]:
    """Read cards and launches. The revisions were read first, so a change meanwhile is not missed."""
    data, gpus = datasets.names_by_node(), sql.select(Gpu, node=[node.pk for node in nodes], removed=False)
    speeds = _type_speeds() if gpus else {}
    found = {}
    for node in nodes:
        expires_s = now_s + KEEP_S * (1 + node.pk % 100 / 100)
        found[node.pk] = _Holdings(node.revision, expires_s, data[node.pk] | data[None])
    for gpu in sorted(gpus, key=lambda gpu: (gpu.index, gpu.pk)):
        found[gpu.node_id].gpus.append((gpu, _speed_of(gpu, speeds.get(scheduler.canonical_type(gpu.type)))))
    launches = {launch.pk: launch for launch in with_jobs(node=list(found), state=HOLDING)}
    if base_launches := [launch for launch in launches.values() if launch.base_key]:
        prefetch_related_objects(base_launches, "attached_launches__attempts__job__owner")
    for launch in launches.values():
        found[launch.node_id].launches.append(launch)
    with_cards = [pk for pk, launch in launches.items() if found[launch.node_id].gpus]
    for reservation in sorted(sql.select(Reservation, launch=with_cards), key=lambda one: one.pk):
        reservation.launch = launch = launches[reservation.launch_id]
        found[launch.node_id].reservations[reservation.gpu_id].append(reservation)
    return found


def _view(node: Node, holdings: _Holdings) -> NodeView:
    reading = wire.HostReading.model_validate(node.reading) if node.reading else None
    readings = {card.uuid: card for card in (reading and reading.cards) or []}
    cards = [
        CardView(gpu, readings.get(gpu.uuid), speed, list(holdings.reservations.get(gpu.pk, ())))
        for gpu, speed in holdings.gpus
        if gpu.found == node.cards_found
    ]
    gpus = [gpu for gpu, _ in holdings.gpus]
    return NodeView(node, reading, gpus, list(holdings.launches), holdings.datasets, cards)


def _speed_of(gpu: Gpu, of_type: CardSpeed | None) -> float:
    """Return a card's speed: an admin's, its selftest's, its type's as measured, or else the table's."""
    if of_type is None:
        return gpu.speed or gpu.tested_speed or scheduler.table_speed(gpu.type)
    measured = gpu.tested_speed or of_type.measured or (None if gpu.simulated else of_type.tested)
    return gpu.speed or of_type.speed or measured or scheduler.table_speed(gpu.type)


def _type_speeds() -> dict[str, CardSpeed]:
    found = sorted(sql.select(CardSpeed), key=lambda row: row.speed is not None)
    return {scheduler.canonical_type(row.type): row for row in found}
