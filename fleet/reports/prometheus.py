"""The fleet as Prometheus metrics. They are read from the database at each scrape."""

from collections.abc import Iterable, Iterator
from datetime import date

from django.db.models import Count, Min, Sum
from django.utils import timezone
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import CardView
from fleet.inventory import versions
from fleet.jobs.models import Job
from fleet.reports import energy_price, usage
from fleet.reports.models import DailyEnergy
from gpufleet.states import JobState, NodeState
from gpufleet.units import MIB
from gpufleet.wire import CardReading

_Sample = tuple[list[str], float | None]
# Each counter's name and meaning, its column, and the column that is 0 while it is unknown.
_ENERGY = (
    ("gpu_energy_joules_total", "What the cards drew.", "joules", "metered_s"),
    ("gpu_metered_seconds_total", "Card-seconds with a power reading.", "metered_s", "card_s"),
    ("gpu_unused_seconds_total", "Card-seconds held while not busy.", "unused_s", "watched_s"),
    ("gpu_unused_joules_total", "What the cards drew meanwhile.", "unused_joules", "metered_s"),
)


def _family(name: str, meaning: str, labels: list[str], samples: Iterable[_Sample]) -> Metric:
    """Build a counter or a gauge, leaving out the samples whose value is unknown."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gpufleet_{name}", meaning, labels=labels)
    for values, number in samples:
        if number is not None:
            family.add_metric(values, number)
    return family


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _of_card(card: CardView, online: bool) -> dict[tuple[str, str], float | None]:
    reading = card.reading if online and card.reading else CardReading(uuid="", index=0)
    return {
        ("memory_bytes", "Its memory."): _times(card.gpu.vram_total_mb, MIB),
        ("memory_used_bytes", "In use by anything."): _times(reading.vram_used_mb, MIB),
        ("memory_reserved_bytes", "Reserved for jobs."): card.reserved_mb * MIB,
        ("utilization_ratio", "How busy it is."): _times(reading.utilization_pct, 0.01),
        ("temperature_celsius", "Its temperature."): reading.temperature_c,
        ("power_watts", "What it draws."): reading.power_w,
        ("healthy", "1 unless it is lost, faulty or quarantined."): int(not card.problem),
    }


class _Fleet(Collector):
    def collect(self) -> Iterator[Metric]:
        yield from self._jobs()
        yield from self._nodes()
        yield from self._usage()
        yield from self._energy()

    def _jobs(self) -> Iterator[Metric]:
        counts = dict(Job.objects.values_list("state").annotate(Count("pk")))
        yield _family("jobs", "Jobs by state.", ["state"], (([one], counts.get(one, 0)) for one in JobState))
        oldest = Job.objects.filter(state=JobState.QUEUED, paused=False).aggregate(at=Min("queued_at"))["at"]
        waited_s = (timezone.now() - oldest).total_seconds() if oldest else 0
        yield _family("longest_wait_seconds", "Of the jobs that are queued now.", [], [([], waited_s)])

    def _nodes(self) -> Iterator[Metric]:
        fleet = load_fleet()
        states = (([view.node.name, one], int(view.state == one)) for view in fleet for one in NodeState)
        yield _family("node_state", "1 for the state that a node is in.", ["node", "state"], states)
        workers = (
            ([view.node.name, version], int(versions.is_outdated(view.node)))
            for view in fleet
            if (version := view.node.facts.get("version"))
        )
        yield _family("worker_outdated", "1 if it is older than the server.", ["node", "version"], workers)
        cards = [
            (
                [view.node.name, str(card.gpu.index), card.gpu.type, str(card.gpu.simulated).lower()],
                _of_card(card, view.node.online),
            )
            for view in fleet
            for card in view.cards
        ]
        for key in cards[0][1] if cards else ():
            samples = ((labels, values[key]) for labels, values in cards)
            yield _family(f"gpu_{key[0]}", key[1], ["node", "gpu", "type", "simulated"], samples)

    def _usage(self) -> Iterator[Metric]:
        rows = usage.report(usage.Period(since=date.min, until=None), "project").rows
        for name, meaning in (("allocated", "Card-seconds held."), ("used", "Those, times how busy.")):
            samples = (
                ([row.name, str(row.simulated).lower()], _times(getattr(row, f"{name}_gpu_hours"), 3600))
                for row in rows
            )
            yield _family(f"gpu_{name}_seconds_total", meaning, ["project", "simulated"], samples)

    def _energy(self) -> Iterator[Metric]:
        sums = {f"all_{name}": Sum(name) for _, _, *names in _ENERGY for name in names}
        keys = ("use", "user__username", "project__name", "simulated")
        rows = list(DailyEnergy.objects.values(*keys).annotate(**sums))
        for name, meaning, column, known_by in _ENERGY:
            samples = (
                (
                    [*(row[key] or "" for key in keys[:-1]), str(row["simulated"]).lower()],
                    row[f"all_{column}"],
                )
                for row in rows
                if row[f"all_{known_by}"] and (row["use"] == DailyEnergy.Use.JOBS or "unused" not in name)
            )
            yield _family(name, meaning, ["use", "user", "project", "simulated"], samples)
        price = energy_price.current()
        priced = [([price.currency], price.price_per_kwh)]
        yield _family("energy_price_per_kwh", "As an admin has set it.", ["currency"], priced)


def render() -> bytes:
    return generate_latest(_Fleet())
