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
MAX_METRICS_BYTES = 64 * MIB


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
    return [_report(launch, wanted.get(launch.id), budget) for launch in launches]


def _report(launch: Launch, wanted: wire.Wanted | None, budget: int) -> wire.LaunchReport:
    # The state is read first: once it says exited, the sizes read after it are final.
    state = state_of(launch)
    folder = launch.folder
    status = folder.read("status") or {}
    started = folder.read("started")
    log_offset, metrics_offset = (wanted.log_offset, wanted.metrics_offset) if wanted else (None, None)
    log = _chunk(jobfiles.open_inside(folder.log, folder.path, None), log_offset, budget)
    metrics_file = jobfiles.open_inside(folder.metrics, folder.work, launch.job_uid)
    metrics = _chunk(metrics_file, metrics_offset, budget, MAX_METRICS_BYTES)
    notices = {**launch.notices, **status.get("notices", {})}
    if metrics.size == MAX_METRICS_BYTES:
        notices["metrics_cut"] = "Only the first 64 MiB of the metrics file are kept. Report less often."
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
        stuck=launch.stuck or status.get("stuck", ""),
        ram_mb=status.get("ram_mb"),
        peak_ram_mb=status.get("peak_ram_mb"),
        peak_vram_mb=launch.peak_vram_mb,
    )


def _chunk(file: BinaryIO | None, offset: int | None, budget: int, cap: int | None = None) -> wire.Chunk:
    """Read a stream's next chunk. Until the server names an offset, read only a little, from the start."""
    if file is None:
        return wire.Chunk(offset=0, size=0)
    with file:
        size = os.fstat(file.fileno()).st_size
        size = min(size, cap or size)
        if offset is None:
            offset, budget = 0, min(budget, 16 * 1024)
        return wire.Chunk(
            offset=offset, data=os.pread(file.fileno(), max(0, min(budget, size - offset)), offset), size=size
        )
