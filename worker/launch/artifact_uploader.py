"""Sending a job's files to the server: checkpoints and examples while it runs, and the rest at its end."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from uuid import UUID

from gpufleet import wire
from gpufleet.connection import ApiError
from gpufleet.errors import UserError
from gpufleet.units import show_bytes, show_duration
from worker import kinds
from worker.context import Context
from worker.kinds.base import Kind
from worker.launch import jobfiles, workdir
from worker.launch.file_listing import Entry, LeftOut, Listing, Tally
from worker.launch.file_sender import FileSender
from worker.launch.live_checkpoints import LiveCheckpoints
from worker.supervisor.folder import LaunchFolder

log = logging.getLogger(__name__)
LOOK_EVERY_S = 1.0
AFTER_A_FAILURE_S = 10.0
_UNLESS_KNOWN = {name: field.default for name, field in wire.Order.model_fields.items()} | {
    "nodes": 1,
    "rank": 0,
}


@dataclass(frozen=True)
class ArtifactUploader:
    context: Context
    launch: UUID
    folder: LaunchFolder
    order: wire.Order | None
    """None if the record of it is damaged."""
    job_uid: int | None
    add_notice: Callable[[str, str], None]

    @property
    def _spec(self) -> dict[str, Any]:
        return self.order.spec if self.order else {}

    @property
    def _kind(self) -> Kind:
        return kinds.named(self._spec.get("kind", "command"))

    def _setting(self, name: str) -> Any:
        return getattr(self.order, name, _UNLESS_KNOWN[name])

    @cached_property
    def _baseline(self) -> dict[str, list[int]]:
        return self.folder.read("baseline") or {}

    def _listing(self, name: str, **options: Any) -> Listing:
        first_work = self.context.home / "launches" / str(self.launch) / "work"
        return Listing(self.folder.work / name, self.folder.work, first_work, **options)

    def _checkpoint(self) -> Listing:
        """List the checkpoint folder, less what other nodes saved and this one has not changed."""
        return self._listing(
            "checkpoint",
            wanted=lambda path, info: self._baseline.get(f"checkpoint/{path}") != jobfiles.version_of(info),
        )

    def _sender(self, pause: Callable[[float, int], bool], waits_for_room: bool) -> FileSender:
        return FileSender(
            self.context.server, self.launch, self.folder.path, self.job_uid, pause, waits_for_room
        )

    @contextlib.contextmanager
    def uploading_in_background(self, collect_metrics: Callable[[], None]) -> Iterator[None]:
        """Collect metrics, and upload new checkpoints and examples, during the block."""
        over = threading.Event()
        sender = self._sender(lambda s, _: over.wait(s) if s else over.is_set(), waits_for_room=False)

        def keep_uploading() -> None:
            checkpoints = None
            while not over.wait(LOOK_EVERY_S):
                collect_metrics()
                try:
                    checkpoints = checkpoints or LiveCheckpoints(
                        self.folder, self._checkpoint(), sender, self.add_notice
                    )
                    self._upload_examples(sender)
                    checkpoints.send_newest()
                except (OSError, UserError) as error:
                    log.debug("A checkpoint was not sent: %s", error)
                    over.wait(0 if isinstance(error, FileNotFoundError) else AFTER_A_FAILURE_S)
                except Exception:
                    log.exception("Launch %s sends no more checkpoints while it runs.", self.launch)
                    self.add_notice("no_checkpoints", "Its checkpoints can't be sent until it ends.")
                    break

        threading.Thread(target=keep_uploading, name=f"checkpoints-{self.launch}", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _upload_examples(self, sender: FileSender) -> None:
        """Send a fine-tune's rendered examples, if the trainer has written any since they were last sent."""
        with contextlib.suppress(OSError, UserError):
            if not (file := jobfiles.open_inside(self.folder.examples, self.folder.data, self.job_uid)):
                return
            with file:
                info = os.fstat(file.fileno())
                if (version := {"ns": info.st_mtime_ns, "size": info.st_size}) != self.folder.read(
                    "examples"
                ):
                    with contextlib.suppress(ApiError):
                        sender.persistently(
                            lambda: sender.server.deliver(
                                self.launch, wire.EXAMPLES, self.folder.examples.name, file
                            )
                        )
                    self.folder.write("examples", version, durable=False)

    def deliver(self, completed: bool, pause: Callable[[float, int], bool], fetching: bool = False) -> Tally:
        """Send the output and working folders, and the checkpoint if it is needed. Return what was not sent.

        With `fetching`, someone has asked for what was kept, so no limit applies.
        """
        sender, left_out = self._sender(pause, waits_for_room=not fetching), LeftOut()
        if not fetching:
            self._upload_examples(sender)
        output = self._listing("output")
        sender.send(wire.OUTPUT, output.entries(left_out), _bytes_in(output.entries), left_out.unsent)
        self._send_workdir(sender, completed, fetching, left_out)
        self._send_checkpoint(sender, completed, left_out)
        for key, tally, what in (
            ("files_skipped", left_out.empty, "Left out, for having no content"),
            ("files_renamed", left_out.renamed, "Renamed, for having another's name once escaped"),
        ):
            if tally.files:
                self.add_notice(key, f"{what}: {tally}.")
        return left_out.unsent

    def keep(self, unsent: Tally) -> wire.Kept | None:
        """Tell the job of the files that stay on this host, if there are any."""
        if not unsent.files:
            return None
        for_s, job_id = self._setting("keep_on_host_s"), self.order.job_id if self.order else "JOB"
        self.add_notice(
            "files_kept",
            f"Not sent: {unsent}. That is {show_bytes(unsent.size_bytes)}, which stays on "
            f"{self.context.settings.name} for {show_duration(for_s)}, in {self.context.home / 'kept'}. "
            f"`gpufleet fetch {job_id}` or `gpufleet download {job_id}` brings it.",
        )
        return wire.Kept(files=unsent.files, size_bytes=unsent.size_bytes, for_s=for_s)

    def entries_so_far(self, checkpoint: bool) -> Iterator[Entry]:
        """List the checkpoint, or else what would be the job's artifacts if it ended now."""
        if checkpoint:
            return self._checkpoint().entries(LeftOut())
        return itertools.chain(
            self._listing("output").entries(LeftOut()), self._workdir()[1].entries(LeftOut())
        )

    def _workdir(self) -> tuple[str, workdir.Workdir]:
        """Return the name that the working folder has among the artifacts, and its listing."""
        names = (f"workdir~{count}" if count > 1 else "workdir" for count in itertools.count(1))
        name = next(name for name in names if not os.path.lexists(self.folder.output / name))
        listing = self._listing("code", prefix=f"{name}/", copies_linked=False)
        has_baseline = self.order is None or "workdir_limit_bytes" in self.order.model_fields_set
        baseline, outputs = self._baseline if has_baseline else None, self._spec.get("outputs")
        return name, workdir.Workdir(listing, baseline, outputs, writes_data=self._kind.writes_data)

    def _send_workdir(self, sender: FileSender, completed: bool, fetching: bool, left_out: LeftOut) -> None:
        name, found = self._workdir()
        sizes = [entry.size for entry in found.entries(LeftOut())]
        if sizes and name != "workdir":
            self.add_notice(
                "workdir_renamed", f"Its output has a workdir, so its own folder is under {name}/."
            )
        resumes = self._spec.get("resume_workdir")
        # Like a checkpoint, a folder that another attempt may go on from has no limit.
        may_resume = resumes and (not completed or self._setting("nodes") != 1)
        limit_bytes = sum(sizes) if fetching or may_resume else self._setting("workdir_limit_bytes")
        before = left_out.unsent.files
        entries = workdir.within_limit(found.entries(left_out), sizes, limit_bytes, left_out)
        sent = sender.send(wire.WORKDIR, entries, min(sum(sizes), limit_bytes), left_out.unsent)
        if resumes and left_out.unsent.files == before:
            self._seal_workdir(sender, sent, found.removed(self._setting("removed")))
        # A job that stopped early may not have got as far as one of its outputs.
        if (
            found.patterns.unmatched
            and found.passed_over
            and (completed or not sizes)
            and not self._setting("rank")
        ):
            self._spare_unnamed(sender, found, fetching, left_out)

    def _seal_workdir(self, sender: FileSender, files: int, removed: list[str]) -> None:
        if len(removed) > wire.MOST_REMOVED:
            many = f"It deleted over {wire.MOST_REMOVED:,} files of its code. The rest come back."
            self.add_notice("many_removed", many)
        seal = wire.Seal(files=files, removed=removed[: wire.MOST_REMOVED])
        with contextlib.suppress(UserError):  # The next attempt's events say so.
            sender.persistently(lambda: sender.server.seal(self.launch, wire.WORKDIR, seal))

    def _spare_unnamed(
        self, sender: FileSender, found: workdir.Workdir, fetching: bool, left_out: LeftOut
    ) -> None:
        """Keep what `outputs` passed over, as a pattern that matches nothing is likely to be misspelt."""
        named = {entry.name for entry in found.entries(LeftOut())}
        others = (
            entry for entry in replace(found, outputs=None).entries(LeftOut()) if entry.name not in named
        )
        if fetching:
            sender.send(wire.WORKDIR, others, 0, left_out.unsent)
        for entry in others:
            left_out.unsent.add(
                entry.name,
                f"not in outputs, whose {min(found.patterns.unmatched)} matched nothing",
                entry.size,
            )

    def _send_checkpoint(self, sender: FileSender, completed: bool, left_out: LeftOut) -> None:
        listing, is_gang, own = self._checkpoint(), self._setting("nodes") != 1, LeftOut()
        count = sum(1 for _ in listing.entries(own)) + own.unsent.files
        if not (count or is_gang):
            return
        before = left_out.unsent.files
        try:
            if count and completed and not (is_gang and self._gang_has_failed(sender)):
                if not self._kind.needs_trainer:
                    what = "It has succeeded, so its checkpoint folder (../checkpoint) is deleted."
                    self.add_notice("checkpoint_deleted", what)
                return
            sent = sender.send(
                wire.LAST_DRAFT, listing.entries(left_out), _bytes_in(listing.entries), left_out.unsent
            )
            if left_out.unsent.files == before:
                sender.persistently(
                    lambda: sender.server.seal(self.launch, wire.LAST_DRAFT, wire.Seal(files=sent))
                )
                return
        except UserError as error:
            for entry in listing.entries(LeftOut()):
                left_out.unsent.add(entry.name, str(error), entry.size)
        if count:
            self.add_notice(
                "checkpoint_kept", "Its last checkpoint did not arrive whole, so the one before stands."
            )

    def _gang_has_failed(self, sender: FileSender) -> bool:
        """Wait for the other parts to end. If one fails, the next attempt needs this part's checkpoint."""
        while (failed := sender.persistently(lambda: sender.server.gang_has_failed(self.launch))) is None:
            sender.pause(0.5, 0)
        return failed


def _bytes_in(entries: Callable[[LeftOut], Iterator[Entry]]) -> int:
    return sum(entry.size for entry in entries(LeftOut()))
