"""Sending a job's files to the server: checkpoints and examples while it runs, and the rest at its end."""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from uuid import UUID

from gpufleet import wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.errors import UserError
from worker.context import Context
from worker.launch import jobfiles
from worker.supervisor.folder import LaunchFolder

log = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class ArtifactUploader:
    context: Context
    launch: UUID
    folder: LaunchFolder
    job_uid: int | None
    unwanted: threading.Event

    @contextlib.contextmanager
    def uploading_in_background(self) -> Iterator[None]:
        """Upload new checkpoints and examples during the block. None is sealed after it has ended."""
        over, sealing = threading.Event(), threading.Lock()

        def keep_uploading() -> None:
            while not over.wait(LOOK_EVERY_S):
                self._upload_examples(over)
                try:
                    self._upload_newest_checkpoint(over, sealing)
                except (OSError, UserError) as error:
                    log.debug("A checkpoint was not sent: %s", error)

        threading.Thread(target=keep_uploading, name=f"checkpoints-{self.launch}", daemon=True).start()
        try:
            yield
        finally:
            with sealing:
                over.set()

    def _upload_examples(self, given_up: threading.Event) -> None:
        """Send a fine-tune's rendered examples, if the trainer has written any since they were last sent."""
        path, top = self.folder.examples, self.folder.data
        with contextlib.suppress(OSError, UserError):
            if not (file := jobfiles.open_inside(path, top, self.job_uid)):
                return
            with file:
                info = os.fstat(file.fileno())
                version = {"ns": info.st_mtime_ns, "size": info.st_size}
                if version != self.folder.read("examples") and (
                    self._send(wire.EXAMPLES, top, path, file, given_up) or not given_up.is_set()
                ):
                    self.folder.write("examples", version, durable=False)

    def _upload_newest_checkpoint(self, over: threading.Event, sealing: threading.Lock) -> None:
        top = self.folder.checkpoint
        sealed = [(path.stat().st_mtime_ns, path.parent) for path in top.glob(f"[!.]*/{MANIFEST}")]
        sealed_ns, newest = max(sealed, default=(0, top))
        # One that is older than the start came from the server.
        last = self.folder.read("shipped") or {"ns": (self.folder.path / "started.json").stat().st_mtime_ns}
        if sealed_ns <= last["ns"]:
            return
        area = _new_draft()
        with contextlib.ExitStack() as held:
            # All are opened first, as the job may delete this checkpoint for a newer one at any time.
            files = {
                path: held.enter_context(file)
                for path in jobfiles.walk(newest)
                if (file := jobfiles.open_inside(path, top, self.job_uid))
            }
            whole = (newest / MANIFEST).exists()
            if whole and all(self._send(area, top, path, file, over) for path, file in files.items()):
                with sealing:
                    if not over.is_set():
                        self.context.server.seal(self.launch, area)
        self.folder.write("shipped", {"ns": sealed_ns}, durable=False)

    def deliver(self, with_checkpoint: bool) -> str:
        """Send the output folder and, if asked, the checkpoint folder. Return a notice of unsent files."""
        self._upload_examples(self.unwanted)
        areas = {wire.OUTPUT: self.folder.output}
        if with_checkpoint and any(jobfiles.walk(self.folder.checkpoint)):
            areas[_new_draft()] = self.folder.checkpoint
        refused = []
        for area, top in areas.items():
            for path in jobfiles.walk(top):
                with jobfiles.open_inside(path, top, self.job_uid) or contextlib.nullcontext() as file:
                    if not (file and self._send(area, top, path, file, self.unwanted)):
                        refused.append(path.relative_to(self.folder.work).as_posix())
            while area != wire.OUTPUT and not self.unwanted.is_set():
                with contextlib.suppress(Unreachable, ApiError):
                    self.context.server.seal(self.launch, area)
                    break
                self.unwanted.wait(1)
        if not refused or self.unwanted.is_set():
            return ""
        kept = self.context.home / "kept" / str(self.launch)
        kept.mkdir(mode=0o700, parents=True, exist_ok=True)
        for top in areas.values():
            top.rename(kept / top.name)
        return (
            f"{len(refused)} of its files were not sent: links out of the folder, special files, or over "
            f"the size limit ({', '.join(refused[:5])}). They are kept on the node, in {kept}."
        )

    def _send(self, area: str, top: Path, path: Path, file: BinaryIO, given_up: threading.Event) -> bool:
        name = os.fsencode(path.relative_to(top)).decode(errors="backslashreplace").replace("\n", "\\n")
        while not given_up.is_set():
            try:
                self.context.server.deliver(self.launch, area, name, file, lambda: not given_up.wait(1))
                return True
            except (Unreachable, ApiError) as error:
                if isinstance(error, ApiError) and error.status in (413, 422):
                    break
                given_up.wait(1)
        return False


def _new_draft() -> str:
    return f"draft-{secrets.token_hex(6)}"
