"""Putting a report's bytes on disk. This is the slow part of a sync, and is done outside the lock."""

from dataclasses import dataclass

from fleet.adapters import registry
from fleet.core import sql
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.launches import attach_attempts
from fleet.jobs.storage import log_files
from gpufleet import wire
from gpufleet.states import LaunchState, Reason


@dataclass(frozen=True)
class Arrival:
    report: wire.LaunchReport
    sizes: dict[log_files.Stream, int]
    log_grew: bool
    metrics_grew: bool
    complete: bool
    flaw: str


def store(launch: Launch, report: wire.LaunchReport) -> Arrival:
    final = report.state == LaunchState.ENDED
    chunks: dict[log_files.Stream, wire.Chunk] = {name: getattr(report, name) for name in log_files.STREAMS}
    sizes, grew = {}, {}
    for name, chunk in chunks.items():
        sizes[name], grew[name] = log_files.append(launch.pk, name, chunk, final)
    complete = final and all(sizes[name] >= chunk.size for name, chunk in chunks.items())
    succeeded = complete and report.ending and report.ending.reason == Reason.COMPLETED
    flaw = registry.flaw_in(launch) if succeeded and _makes_an_adapter(launch) else ""
    return Arrival(report, sizes, grew["log"] or grew["setup"], grew["metrics"], complete, flaw)


def _makes_an_adapter(launch: Launch) -> bool:
    if launch.base_key or launch.rank:
        return False
    attach_attempts([launch], with_jobs=False)
    return sql.exists(Job, pk=launch.attempt.job_id, kind="adapter")
