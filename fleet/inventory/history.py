"""Past readings: averaged in memory, written in batches, rolled up and expired."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from django.conf import settings
from django.db.models import Max

from fleet.inventory.models import Node, Sample
from gpufleet import wire

# Each period, and how long its samples are kept unless GPUFLEET_KEEP_READINGS says otherwise.
TIERS_S = {10: 3 * 3600, 300: 8 * 86400, 3600: 90 * 86400}
FINEST_S = min(TIERS_S)

Series = dict[str, float]
_lock = threading.Lock()
_open: dict[tuple[int, int], list[Series]] = defaultdict(list)


def series_of(reading: wire.HostReading) -> Series:
    """Return a reading's known numbers by name: `cpu`, `ram`, and `<measure>:<card uuid>`."""
    values: dict[str, float | None] = {"cpu": reading.cpu_pct}
    if reading.ram_total_mb is not None and reading.ram_available_mb is not None:
        values["ram"] = reading.ram_total_mb - reading.ram_available_mb
    for card in reading.cards or []:
        values[f"vram:{card.uuid}"] = card.vram_used_mb
        values[f"utilization:{card.uuid}"] = card.utilization_pct
        values[f"temperature:{card.uuid}"] = card.temperature_c
        values[f"power:{card.uuid}"] = card.power_w
    return {name: value for name, value in values.items() if value is not None}


def add(node_id: int, reading: wire.HostReading, now_s: float | None = None) -> None:
    with _lock:
        _open[node_id, _floor(now_s or time.time(), FINEST_S)].append(series_of(reading))


def flush(now_s: float | None = None) -> None:
    """Write the periods that are over."""
    current_s = _floor(now_s or time.time(), FINEST_S)
    with _lock:
        closed = {key: _open.pop(key) for key in list(_open) if key[1] < current_s}
    _store(closed, FINEST_S)


def roll_up(now_s: float | None = None) -> None:
    """Average fine samples into coarser ones, and delete those that are past their time."""
    now_s = now_s or time.time()
    for fine_s, coarse_s in pairwise(TIERS_S):
        last_s = Sample.objects.filter(period_s=coarse_s).aggregate(last=Max("start_s"))["last"]
        fine = Sample.objects.filter(
            period_s=fine_s,
            start_s__gte=0 if last_s is None else last_s + coarse_s,
            # The margin lets the period's last fine samples arrive first.
            start_s__lt=_floor(now_s - 3 * FINEST_S, coarse_s),
        )
        groups: dict[tuple[int, int], list[Series]] = defaultdict(list)
        for node_id, start_s, means in fine.values_list("node_id", "start_s", "means").iterator():
            groups[node_id, _floor(start_s, coarse_s)].append(means)
        _store(groups, coarse_s)
    longest_s = settings.KEEP_READINGS_S or now_s
    for period_s, usual_s in TIERS_S.items():
        keep_s = longest_s if period_s == max(TIERS_S) else min(usual_s, longest_s)
        Sample.objects.filter(period_s=period_s, start_s__lt=now_s - keep_s).delete()


def read(node: Node, span_s: int) -> tuple[int, list[tuple[int, Series]]]:
    """Return the finest period that covers the span, and its samples."""
    period_s = next((period for period, keep_s in TIERS_S.items() if keep_s >= span_s), max(TIERS_S))
    samples = node.samples.filter(period_s=period_s, start_s__gte=time.time() - span_s).order_by("start_s")
    return period_s, list(samples.values_list("start_s", "means"))


def _store(groups: dict[tuple[int, int], list[Series]], period_s: int) -> None:
    if not groups:
        return
    existing = set(Node.objects.values_list("pk", flat=True))
    samples = [
        Sample(node_id=node_id, period_s=period_s, start_s=start_s, means=_means(readings))
        for (node_id, start_s), readings in groups.items()
        if node_id in existing
    ]
    Sample.objects.bulk_create(samples, batch_size=500, ignore_conflicts=True)


def _means(readings: Iterable[Series]) -> Series:
    values: dict[str, list[float]] = defaultdict(list)
    for reading in readings:
        for name, value in reading.items():
            values[name].append(value)
    return {name: round(sum(found) / len(found), 1) for name, found in values.items()}


def _floor(time_s: float, period_s: int) -> int:
    return int(time_s // period_s * period_s)
