"""What the worker tells the server about its launches."""

import contextlib
import os
from collections.abc import Iterable
from typing import BinaryIO
from uuid import UUID

from gpufleet import wire
from gpufleet.states import LaunchState
from gpufleet.units import MIB
from worker.launch import jobfiles
from worker.launch.runner import Launch
from worker.supervisor.folder import now_s

SYNC_BUDGET_BYTES = 4 * MIB
FIRST_CHUNK_BYTES = 16 * 1024


def state_of(launch: Launch) -> LaunchState:
    if launch.finished.is_set():
        return LaunchState.ENDED
    if launch.ending:
        return LaunchState.EXITED
    return LaunchState.RUNNING if launch.folder.has("started") else LaunchState.PREPARING


def fingerprint(launches: Iterable[Launch]) -> tuple[list[LaunchState], list[int]]:
    """Return the launches' states and output sizes, which change when there is something to report."""
    states, sizes = [], []
    for launch in launches:
        states.append(state_of(launch))
        for path in (launch.folder.log, launch.folder.metrics, launch.folder.setup.log):
            with contextlib.suppress(OSError):
                sizes.append(path.lstat().st_size)
    return states, sizes


def has_more_to_send(report: wire.LaunchReport, wanted: wire.Wanted) -> bool:
    """Tell whether output is waiting. Say no if the server took none of the last, as on a full disk."""
    sent = (
        (report.log, wanted.log_offset),
        (report.metrics, wanted.metrics_offset),
        (report.setup, wanted.setup_offset),
    )
    return any(chunk.size > offset and (offset != chunk.offset or not chunk.data) for chunk, offset in sent)


def report_all(launches: list[Launch], wanted: dict[UUID, wire.Wanted]) -> list[wire.LaunchReport]:
    """Report each launch, with each stream going on from the offset that the server last named."""
    budget = SYNC_BUDGET_BYTES // max(1, 2 * len(launches))
    reports = []
    for launch in launches:
        try:
            reports.append(_report(launch, wanted.get(launch.id), budget))
        except Exception as error:
            launch.complain(error)
            reports.append(
                _bare_report(launch, may_end=getattr(error, "errno", None) not in jobfiles.SHORTAGES)
            )
    return reports


def _bare_report(launch: Launch, may_end: bool) -> wire.LaunchReport:
    """Report what is known of a launch without reading its folder."""
    state, nothing = state_of(launch), wire.Chunk(offset=0, size=0)
    return wire.LaunchReport(
        id=launch.id,
        state=LaunchState.EXITED if state == LaunchState.ENDED and not may_end else state,
        log=nothing,
        metrics=nothing,
        notices=[wire.Notice(key=key, text=text) for key, text in launch.notices.copy().items()],
        ending=wire.Ending(**launch.ending) if launch.ending else None,
        kept=launch.kept,
        stuck=launch.stuck,
    )


def _report(launch: Launch, wanted: wire.Wanted | None, budget: int) -> wire.LaunchReport:
    # The state is read first: once it says exited, the sizes read after it are final.
    state = state_of(launch)
    folder = launch.folder
    status = folder.read("status") or {}
    started = folder.read("started")
    log = _chunk(
        jobfiles.open_inside(folder.log, folder.path, None), wanted.log_offset if wanted else None, budget
    )
    metrics_file = jobfiles.open_inside(folder.metrics, folder.work, launch.job_uid)
    if wanted:
        metrics = launch.metrics.chunk(metrics_file, wanted.metrics_offset, budget, bool(launch.ending))
    else:
        metrics = _chunk(metrics_file, None, 0)  # Its size alone, until the server names an offset.
    notices = {**launch.notices, **status.get("notices", {})}
    return wire.LaunchReport(
        id=launch.id,
        state=state,
        age_s=max(0, now_s() - started["at_s"]) if started else None,
        log=log,
        metrics=metrics,
        setup=_chunk(
            jobfiles.open_inside(folder.setup.log, folder.path, None),
            wanted.setup_offset if wanted else None,
            budget,
        ),
        notices=[wire.Notice(key=key, text=text) for key, text in notices.items()],
        ending=wire.Ending(**launch.ending)
        if launch.ending and state.order >= LaunchState.EXITED.order
        else None,
        kept=launch.kept,
        stuck=launch.stuck or status.get("stuck", ""),
        ram_mb=status.get("ram_mb"),
        peak_ram_mb=status.get("peak_ram_mb"),
        peak_vram_mb=launch.peak_vram_mb,
    )


def _chunk(file: BinaryIO | None, offset: int | None, budget: int) -> wire.Chunk:
    """Read a stream's next chunk. Until the server names an offset, read only a little, from the start."""
    if file is None:
        return wire.Chunk(offset=0, size=0)
    with file:
        size = os.fstat(file.fileno()).st_size
        if offset is None:
            offset, budget = 0, min(budget, FIRST_CHUNK_BYTES)
        return wire.Chunk(
            offset=offset, data=os.pread(file.fileno(), max(0, min(budget, size - offset)), offset), size=size
        )
