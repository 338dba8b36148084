"""Putting a report's bytes on disk. This is the slow part of a sync, and is done outside the lock."""

from dataclasses import dataclass

from fleet.jobs.models import Launch
from fleet.jobs.storage import log_files
from gpufleet import wire
from gpufleet.states import LaunchState, Reason


@dataclass(frozen=True)
class Ingested:
    report: wire.LaunchReport
    sizes: dict[log_files.Stream, int]
    log_grew: bool
    metrics_grew: bool
    complete: bool
    flaw: tuple[Reason, str] | None


def store(launch: Launch, report: wire.LaunchReport) -> Ingested:
    """Append a report's chunks to the launch's files, and check its results once they are complete."""
    final = report.state == LaunchState.ENDED
    chunks: dict[log_files.Stream, wire.Chunk] = {name: getattr(report, name) for name in log_files.STREAMS}
    sizes, grew = {}, {}
    for name, chunk in chunks.items():
        sizes[name], grew[name] = log_files.append(launch.pk, name, chunk, final)
    complete = final and all(sizes[name] >= chunk.size for name, chunk in chunks.items())
    succeeded = complete and report.ending and report.ending.reason == Reason.COMPLETED
    has_results = succeeded and not (launch.base_key or launch.rank)
    flaw = launch.job.handler.flaw_in_results(launch) if has_results else None
    return Ingested(report, sizes, grew["log"] or grew["setup"], grew["metrics"], complete, flaw)
