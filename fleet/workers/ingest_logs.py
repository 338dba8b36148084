"""Putting a report's bytes on disk. This is the slow part of a sync, and is done outside the lock."""

import logging
from dataclasses import dataclass

from django.db import InterfaceError, OperationalError

from fleet.jobs.models import Launch
from fleet.jobs.storage import log_files
from gpufleet import wire
from gpufleet.states import LaunchState, Reason

log = logging.getLogger(__name__)
SERVER_FAULT = "The server could not store its results ({}). The server's log has the rest."


@dataclass(frozen=True)
class Ingested:
    report: wire.LaunchReport
    sizes: dict[log_files.Stream, int]
    log_grew: bool = False
    metrics_grew: bool = False
    complete: bool = False
    flaw: tuple[Reason, str] | None = None
    lacks_room: bool = False
    """It has ended, and the rest of its log did not fit."""


def store(launch: Launch, report: wire.LaunchReport) -> Ingested:
    """Append a report's chunks to the launch's files, and check its results once they are complete."""
    try:
        return _store(launch, report)
    except (OperationalError, InterfaceError):
        raise
    except Exception as error:
        if final := report.state == LaunchState.ENDED:
            log.exception("The log or the results of launch %s could not be stored.", launch.pk)
        flaw = Reason.NODE_FAULT, SERVER_FAULT.format(type(error).__name__)
        offsets = {name: getattr(report, name).offset for name in log_files.STREAMS}
        return Ingested(report, offsets, complete=final, flaw=flaw)


def _store(launch: Launch, report: wire.LaunchReport) -> Ingested:
    final = report.state == LaunchState.ENDED
    chunks: dict[log_files.Stream, wire.Chunk] = {name: getattr(report, name) for name in log_files.STREAMS}
    sizes, grew = {}, {}
    for name, chunk in chunks.items():
        sizes[name], grew[name] = log_files.append(launch.pk, name, chunk, final)
    complete = final and all(sizes[name] >= chunk.size for name, chunk in chunks.items())
    succeeded = complete and report.ending and report.ending.reason == Reason.COMPLETED
    has_results = succeeded and not (launch.base_key or launch.rank)
    flaw = launch.job.handler.flaw_in_results(launch) if has_results else None
    lacks_room = final and any(
        one.offset <= sizes[name] < one.offset + len(one.data) for name, one in chunks.items()
    )
    return Ingested(report, sizes, grew["log"] or grew["setup"], grew["metrics"], complete, flaw, lacks_room)
