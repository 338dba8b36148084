"""What a sync says about running attempts: their memory, progress, metrics and how busy their cards are."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from fleet.cluster import gpu_accounting, intervals
from fleet.core import notify, sql
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.metrics import progress, summaries
from fleet.jobs.models import Attempt, Launch
from fleet.planning import elastic
from fleet.workers.ingest_logs import Ingested
from gpufleet import wire
from gpufleet.states import JobState, LaunchState

# A smaller change in a launch's RAM, as a share of it, is not worth having its node read again.
RAM_STEP = 0.05
_COLUMNS = ("pk", "job", "peak_ram_mb", "peak_vram_mb", "progress", "metrics")
_Row = dict[str, Any]


@dataclass
class MetricUpdates:
    node_id: int
    attempts: dict[int, _Row] = field(default_factory=lambda: defaultdict(dict))
    launches: dict[UUID, _Row] = field(default_factory=dict)
    topics: set[str] = field(default_factory=set)
    has_first_rate: bool = False
    lose_nodes: list[int] = field(default_factory=list)
    """Attempts whose peers have newly shut a node out. That changes state, and so needs the lock."""

    def store(self) -> None:
        for attempt_id in sorted(pk for pk, fields in self.attempts.items() if fields):
            sql.update(Attempt, {"pk": attempt_id, "state": JobState.RUNNING}, **self.attempts[attempt_id])
        for launch_id, fields in sorted(self.launches.items()):
            sql.update(Launch, {"pk": launch_id}, **fields)
        if self.launches:
            invalidation.touch(self.node_id)
        # An ETA needn't wait for the forecaster's next round.
        notify.changed(*self.topics, plan=self.has_first_rate)
        for attempt in sql.select(Attempt, pk=self.lose_nodes):
            elastic.give_up_lost_nodes(attempt)


def take(
    node: Node, reading: wire.HostReading, launches: list[Launch], reports: dict[UUID, Ingested]
) -> MetricUpdates:
    """Work out what a sync changes in its node's attempts and launches, without storing it."""
    found, span_s = MetricUpdates(node.pk), intervals.measured_span_s(node)
    if intervals.is_large():
        if not (span_s or any(one.report.ending for one in reports.values())):
            return found
        # A log may have grown with one of the reports that were passed over.
        reports = {pk: replace(one, log_grew=one.sizes["log"] > 0) for pk, one in reports.items()}
    busy = gpu_accounting.busyness(reading, launches, span_s)
    claimed = [launch for launch in launches if launch.state != LaunchState.PENDING]
    measured = [launch for launch in claimed if launch.pk in reports and _has_figures(reports[launch.pk])]
    served = _running_attempts(claimed) if busy or measured else {}
    for launch_id, fields in busy.items():
        for attempt in served[launch_id]:
            found.attempts[attempt["pk"]] |= fields
    for launch in measured:
        ingested, was_mb = reports[launch.pk], launch.ram_used_mb or 0
        for attempt in () if launch.abandoned else served[launch.pk]:
            _measure(found, attempt, launch, ingested)
        if abs((ingested.report.ram_mb or 0) - was_mb) > RAM_STEP * was_mb and not ingested.report.ending:
            found.launches[launch.pk] = {"ram_used_mb": ingested.report.ram_mb}
    return found


def _has_figures(ingested: Ingested) -> bool:
    report = ingested.report
    memory_mb = report.peak_ram_mb or report.peak_vram_mb or report.ram_mb
    return bool(ingested.log_grew or ingested.sizes["metrics"] or memory_mb)


def _running_attempts(launches: list[Launch]) -> dict[UUID, list[_Row]]:
    """Read the attempts as they are now, by launch. A base launch has those of its attached launches."""
    ids = {pk for launch in launches for pk in launch.attempt_ids}
    rows = sql.values(Attempt, *_COLUMNS, pk=ids, state=JobState.RUNNING)
    attempts = {row[0]: dict(zip(_COLUMNS, row, strict=True)) for row in rows}
    served: dict[UUID, list[_Row]] = defaultdict(list)
    for launch in launches:
        for holder in filter(None, (launch.pk, launch.base_launch_id)):
            served[holder] += [attempts[pk] for pk in launch.attempt_ids if pk in attempts]
    return served


def _measure(found: MetricUpdates, attempt: _Row, launch: Launch, ingested: Ingested) -> None:
    # An attached launch's memory is its base launch's.
    names = () if launch.base_launch_id else ("peak_ram_mb", "peak_vram_mb")
    peaks = {name: getattr(ingested.report, name) or 0 for name in names}
    fields: _Row = {name: peak for name, peak in peaks.items() if peak > (attempt[name] or 0)}
    if launch.rank == 0 and not launch.base_key:
        known = attempt["metrics"]
        # By offset, as the bytes may have come with a sync that broke off before its commit.
        unread = ingested.sizes["metrics"] > known.get("offset", 0)
        if unread:
            fields["metrics"] = summaries.update(known, launch.pk, ingested.complete)
            if elastic.lost_nodes(fields["metrics"]) != elastic.lost_nodes(known):
                found.lose_nodes.append(attempt["pk"])
        latest = progress.update(attempt["progress"], launch.pk, ingested.log_grew, unread)
        if latest != attempt["progress"]:
            fields["progress"] = latest
            found.topics.add("jobs")
            found.has_first_rate |= bool(latest.get("per_s") and not attempt["progress"].get("per_s"))
    found.attempts[attempt["pk"]] |= fields
    if fields or ingested.log_grew or ingested.metrics_grew:
        found.topics.add(f"job.{attempt['job']}")
