"""Booking the cards' power readings as energy, to whoever held each card meanwhile."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import pairwise
from math import inf, isfinite
from typing import Any, NamedTuple
from uuid import UUID

from django.conf import settings
from django.db import DatabaseError
from django.db.models import Q

from fleet.cluster.alerts import FOREIGN_FROM_MB
from fleet.core import locking, sql
from fleet.inventory import power_log
from fleet.inventory.models import WHOLE_CARD_PPM
from fleet.inventory.power_log import Span
from fleet.jobs.kind import kind_named
from fleet.jobs.models import Attempt, Reservation
from fleet.reports.models import DailyEnergy
from gpufleet import wire
from gpufleet.states import JobState

EVERY_S = 5
_DAY_S = 86400
# A longer silence is a wrong clock, or a host that was away and not part of the fleet.
_LONGEST_GAP_S = 90 * _DAY_S
Use = DailyEnergy.Use


@dataclass
class EnergySums:
    card_s: float = 0
    metered_s: float = 0
    joules: float = 0
    watched_s: float = 0
    unused_s: float = 0
    unused_joules: float = 0

    def add(self, other: "EnergySums") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class _Whose(NamedTuple):
    use: str
    user_id: int | None = None
    project_id: int | None = None


class _Holder(NamedTuple):
    """An attempt on a card. Those that train on one base model have the same launch, and split its share."""

    whose: _Whose
    runs_code: bool
    launch_id: UUID
    start_s: float
    end_s: float
    allocated_until_s: float
    """Its GPU-hours go on while its files are sent. It is known to draw nothing then."""
    ppm: int
    vram_mb: int


_Sums = dict[tuple[int, _Whose, bool], EnergySums]
"""By the day since 1970, whose it is, and whether the card is simulated."""


def book() -> None:
    """Add the readings that this process has taken to the days' sums. It does not take the lock."""
    spans = [span for span in power_log.take() if span.end_s - span.start_s < _LONGEST_GAP_S]
    try:
        sums: _Sums = defaultdict(EnergySums)
        # Apart, so that one node's long silence does not have every node's past attempts read.
        for is_gap in (False, True):
            _add_spans(sums, [span for span in spans if _is_gap(span) == is_gap], is_gap)
        _store(sums)
    except locking.InUse:
        power_log.put(spans)
    except DatabaseError:
        power_log.put(spans)
        raise


def _is_gap(span: Span) -> bool:
    return span.end_s - span.start_s > float(settings.OFFLINE_AFTER_S)


def _add_spans(sums: _Sums, spans: list[Span], is_gap: bool) -> None:
    holders = _holders(spans) if spans else {}
    for span in spans:
        for card in span.cards:
            # Nothing is known of a gap but who held the card.
            reading, own = {} if is_gap else card, holders.get((span.node_id, card["uuid"]), [])
            for start_s, end_s in _stretches(span, own):
                present = [one for one in own if one.start_s <= start_s < one.end_s]
                day, simulated, length_s = (
                    int(start_s // _DAY_S),
                    card.get("simulated", False),
                    end_s - start_s,
                )
                for whose, held, part in _shares(reading, present):
                    _add(sums[day, whose, simulated], reading, held * length_s, part * length_s)
                for one in (one for one in own if one.end_s <= start_s < one.allocated_until_s):
                    meter = {"power_w": reading.get("power_w")}
                    _add(sums[day, one.whose, simulated], meter, one.ppm / WHOLE_CARD_PPM * length_s, 0)


def _holders(spans: list[Span]) -> dict[tuple[int, str], list[_Holder]]:
    """Read who held each card during the spans, by its node and UUID."""
    since = datetime.fromtimestamp(min(span.start_s for span in spans), UTC)
    nodes = {span.node_id for span in spans}
    # Two queries, as each has an index of its own.
    found = [
        row
        for recent in (Q(state=JobState.RUNNING), Q(ended_at__gt=since))
        for row in Attempt.objects.filter(recent).values_list(
            *("launches__node", "launches", "launches__base_launch", "launches__placed_at"),
            *("launches__exited_at", "ended_at", "job__owner", "job__project", "job__kind"),
        )
        if row[0] in nodes
    ]
    by_launch: dict[UUID, dict[UUID, tuple[Any, ...]]] = defaultdict(dict)
    for _, launch_id, base_id, placed_at, exited_at, ended_at, user_id, project_id, kind in found:
        ended_s = ended_at.timestamp() if ended_at else inf
        end_s = min(exited_at.timestamp(), ended_s) if exited_at else ended_s
        times_s = placed_at.timestamp(), end_s, end_s if base_id else ended_s
        whose, holding = _Whose(Use.JOBS, user_id, project_id), base_id or launch_id
        by_launch[holding][launch_id] = whose, kind_named(kind).runs_code, holding, *times_s
    holders: dict[tuple[int, str], list[_Holder]] = defaultdict(list)
    columns = ("gpu__node", "gpu__uuid", "launch", "ppm", "vram_mb")
    for node_id, uuid, launch_id, *share in sql.values(Reservation, *columns, launch=list(by_launch)):
        holders[node_id, uuid] += [_Holder(*one, *share) for one in by_launch[launch_id].values()]
    return holders


def _stretches(span: Span, holders: list[_Holder]) -> Iterator[tuple[float, float]]:
    """Cut a span at midnights, and wherever a holder comes or goes."""
    midnights = range(int(span.start_s // _DAY_S + 1) * _DAY_S, int(span.end_s) + 1, _DAY_S)
    edges = [*midnights, *(at for one in holders for at in (one.start_s, one.end_s, one.allocated_until_s))]
    return pairwise(
        sorted({span.start_s, span.end_s, *(at for at in edges if span.start_s < at < span.end_s)})
    )


def _shares(card: dict[str, Any], holders: list[_Holder]) -> list[tuple[_Whose, float, float]]:
    """Return who has a card, how much of it each holds, and each one's part of its energy. Those sum to 1."""
    foreign = _foreign_share(card, holders)
    if not holders:
        is_busy = (card.get("utilization_pct") or 0) >= wire.IDLE_BELOW_PCT
        return [(_Whose(Use.OUTSIDE if foreign or is_busy else Use.IDLE), 1, 1)]
    launches = [one.launch_id for one in holders]
    held = [(one.whose, one.ppm / WHOLE_CARD_PPM / launches.count(one.launch_id)) for one in holders]
    held += [(_Whose(Use.OUTSIDE), foreign)] * bool(foreign)
    total = sum(share for _, share in held)
    return [(whose, share, share / total if total else 1 / len(held)) for whose, share in held]


def _foreign_share(card: dict[str, Any], holders: list[_Holder]) -> float:
    """Return the share of a card's memory that is in use outside gpufleet, if more than a desktop takes."""
    total_mb, used_mb = card.get("vram_total_mb"), card.get("vram_used_mb")
    if not (total_mb and used_mb) or card.get("unified") or any(one.ppm == WHOLE_CARD_PPM for one in holders):
        return 0
    ours_mb = sum(process["vram_mb"] or 0 for process in card.get("processes", ()) if process.get("launch"))
    if not card.get("attributed", True):
        ours_mb = max(ours_mb, sum({one.launch_id: one.vram_mb for one in holders if one.runs_code}.values()))
    # What a holder starts by hand is what the hold is there for.
    foreign_mb = used_mb - ours_mb - sum(one.vram_mb for one in holders if not one.runs_code)
    return float(foreign_mb / total_mb) if foreign_mb > FOREIGN_FROM_MB else 0


def _add(sums: EnergySums, card: dict[str, Any], card_s: float, drawing_s: float) -> None:
    power_w, busy_pct = card.get("power_w"), card.get("utilization_pct")
    joules = 0
    sums.card_s += card_s
    if power_w is not None and isfinite(power_w) and power_w >= 0:
        joules = power_w * drawing_s
        sums.metered_s += card_s
        sums.joules += joules
    if busy_pct is not None:
        sums.watched_s += card_s
        if busy_pct < wire.IDLE_BELOW_PCT:
            sums.unused_s += card_s
            sums.unused_joules += joules


def _store(sums: _Sums) -> None:
    if not sums:
        return
    days = {day: _date(day) for day, _, _ in sums}
    with locking.unlocked_transaction():
        stored = sql.values(DailyEnergy, "pk", "day", "simulated", *_Whose._fields, day=list(days.values()))
        rows = {(day, _Whose(*whose), simulated): pk for pk, day, simulated, *whose in stored}
        for (day, whose, simulated), one in sums.items():
            added = {name: sql.Plus(value) for name, value in vars(one).items()}
            pk = rows.get((days[day], whose, simulated))
            if not (pk and sql.update(DailyEnergy, {"pk": pk}, **added)):
                sql.insert(DailyEnergy(day=days[day], simulated=simulated, **whose._asdict(), **vars(one)))


def _date(days_since_1970: int) -> date:
    return datetime.fromtimestamp(days_since_1970 * _DAY_S, UTC).date()
