"""Launches whose files were not all sent. Their folders stay for a time, and the server may ask for them.

Each is `kept/job-JOB.LAUNCH.UNTIL`, with a Unix time. That is in its name, as a full disk allows a rename.
"""

import logging
import threading
import time
from pathlib import Path
from uuid import UUID

from gpufleet import wire
from gpufleet.connection import Unreachable
from gpufleet.errors import UserError
from worker.context import Context
from worker.launch import saved_state, staging
from worker.launch.artifact_uploader import ArtifactUploader
from worker.launch.file_listing import Tally
from worker.supervisor.folder import LaunchFolder

log = logging.getLogger(__name__)
_PATTERN = "job-*.{}.*"


def keep(home: Path, folder: LaunchFolder, job_id: int, for_s: float) -> None:
    (home / "kept").mkdir(mode=0o700, exist_ok=True)
    kept = folder.path.rename(
        home / "kept" / f"job-{job_id}.{folder.path.name}.{time.time() + for_s + 1:.0f}"
    )
    log.warning("Some files of job %s were not sent. They are in %s for now.", job_id, kept / "work")
    for path in (LaunchFolder(kept).inputs, kept / "datasets"):
        staging.remove_in_background(path)


def _pause(seconds: float, failures: int) -> bool:
    if seconds:
        time.sleep(seconds)
    return False


def _left_s(path: Path) -> float:
    until = path.suffix[1:]
    return int(until) - time.time() if until.isdigit() else float("inf")


class KeptFiles:
    def __init__(self, context: Context) -> None:
        self._context, self._folder = context, context.home / "kept"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._fetching: set[UUID] = set()

    def expire(self) -> None:
        for path in self._folder.glob(_PATTERN.format("*")):
            if _left_s(path) < 0 and not any(str(launch) in path.name for launch in self._fetching):
                log.warning("Deleting %s, whose time is up.", path)
                staging.move_to_trash(self._context.home, path)

    def fetch(self, launches: list[UUID]) -> None:
        for launch in set(launches) - self._fetching:
            self._fetching.add(launch)
            threading.Thread(target=self._fetch, args=[launch], name=f"fetch-{launch}", daemon=True).start()

    def _fetch(self, launch: UUID) -> None:
        try:
            path = next(self._folder.glob(_PATTERN.format(launch)), None)
            gone = wire.Fetched(left=None, problem="The node no longer has them.")
            result = self._send(launch, path) if path else gone
            while not self._tell(launch, result):
                time.sleep(1)
            if path and not result.left:
                staging.move_to_trash(self._context.home, path)
        finally:
            self._fetching.discard(launch)

    def _send(self, launch: UUID, path: Path) -> wire.Fetched:
        folder = LaunchFolder(path)
        order, uid = saved_state.order_in(folder), saved_state.uid_in(folder)
        uploader = ArtifactUploader(self._context, launch, folder, order, uid, lambda key, text: None)
        completed = (folder.read("exit") or {}).get("reason") == "completed"
        try:
            unsent = uploader.deliver(completed, _pause, fetching=True)
        except Exception as error:
            log.exception("The kept files of launch %s could not be sent.", launch)
            (unsent := Tally()).add("its folder", type(error).__name__)
        left = wire.Kept(
            files=unsent.files, size_bytes=unsent.size_bytes, for_s=min(1e10, max(0, _left_s(path)))
        )
        return (
            wire.Fetched(left=left, problem=f"Still there: {unsent}.")
            if unsent.files
            else wire.Fetched(left=None)
        )

    def _tell(self, launch: UUID, result: wire.Fetched) -> bool:
        try:
            self._context.server.fetched(launch, result)
        except Unreachable as error:
            return not error.is_outage
        except UserError:
            pass
        return True
