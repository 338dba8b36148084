"""Sending a job's newest whole checkpoint while it runs."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpufleet import wire
from worker.launch import jobfiles, staging
from worker.launch.file_listing import Entry, LeftOut, Listing, printable
from worker.launch.file_sender import FileSender
from worker.supervisor.folder import LaunchFolder, now_s

MANIFEST = "manifest.json"


def _saves(folder: LaunchFolder) -> dict[str, list[int]]:
    """Return the subfolders that have a manifest, each with that file's version."""
    found = {}
    for path in folder.checkpoint.glob(f"[!.]*/{MANIFEST}"):
        with contextlib.suppress(FileNotFoundError):
            if not path.parent.is_symlink():
                found[path.parent.name] = jobfiles.version_of(path.stat())
    return found


def note_restored(folder: LaunchFolder) -> None:
    if saves := _saves(folder):
        folder.write("shipped", {"saves": saves})


class LiveCheckpoints:
    def __init__(
        self,
        folder: LaunchFolder,
        listing: Listing,
        sender: FileSender,
        add_notice: Callable[[str, str], None],
    ) -> None:
        self._folder, self._listing, self._sender, self._add_notice = folder, listing, sender, add_notice
        self._seen = (folder.read("shipped") or {}).get("saves", {})

    def send_newest(self) -> None:
        """Send the newest save that has not been sent, if there is one. It is sealed only if it is whole."""
        saves = _saves(self._folder)
        if not (new := [name for name, version in saves.items() if self._seen.get(name) != version]):
            return
        name, left_out = max(new, key=lambda name: (saves[name][1], name)), LeftOut()
        snapshot = self._folder.path / "snapshot"
        try:
            entries = self._list(name, left_out)
            held = _hold(entries, snapshot)
            if _versions(self._list(name, LeftOut())) != _versions(entries) or _saves(self._folder) != saves:
                return  # It is being replaced or deleted.
            self._refuse_late_writes(name, saves[name][1], entries, left_out)
            if not left_out.unsent.files:
                self._send(name, held, left_out)
        finally:
            staging.remove_tree(snapshot)
        if left_out.unsent.files:
            self._add_notice(
                "checkpoint_not_whole",
                f"The checkpoint {printable(name)} could not be sent whole, so the one before stands: "
                f"{left_out.unsent}. Write each in a new folder, with {MANIFEST} last.",
            )
        self._seen = saves
        self._folder.write("shipped", {"saves": saves}, durable=False)

    def _list(self, name: str, left_out: LeftOut) -> list[Entry]:
        only_it = replace(
            self._listing,
            enter=lambda folder, _: folder.startswith(f"{name}/"),
            wanted=lambda path, info: path.startswith(f"{name}/") and self._listing.wanted(path, info),
        )
        return list(only_it.entries(left_out))

    def _refuse_late_writes(self, name: str, sealed_ns: int, entries: list[Entry], left_out: LeftOut) -> None:
        """Leave out files that are newer than the manifest, or than the folder's move into place."""
        info = (self._folder.checkpoint / name).stat()
        sealed_ns = max(sealed_ns, info.st_ctime_ns if info.st_ctime_ns > info.st_mtime_ns else 0)
        for entry in entries:
            if entry.source and entry.info.st_mtime_ns > sealed_ns:
                left_out.unsent.add(entry.name, f"it was written after {MANIFEST}")

    def _send(self, name: str, entries: list[Entry], left_out: LeftOut) -> None:
        sender, draft = self._sender, f"draft-{int(1000 * now_s()):012x}"
        # A trial with no file, so that an outage or a full disk is waited out before anything is read.
        trial = wire.Manifest(files=[], bytes_to_come=sum(entry.size for entry in entries))
        sender.persistently(lambda: sender.server.offer(sender.launch, draft, trial))
        seal = wire.Seal(files=sender.send(draft, entries, 0, left_out.unsent), folder=printable(name))
        if left_out.unsent.files:
            sender.persistently(lambda: sender.server.discard(sender.launch, draft))
        else:
            sender.persistently(lambda: sender.server.seal(sender.launch, draft, seal))


def _versions(entries: list[Entry]) -> list[object]:
    return [(entry.name, jobfiles.version_of(entry.info)) for entry in entries]


def _hold(entries: list[Entry], snapshot: Path) -> list[Entry]:
    """Give each file a second name, as the job may delete this save for a newer one at any time."""
    staging.remove_tree(snapshot)
    held = list(entries)
    with contextlib.suppress(OSError):  # Those that get none are read where they are.
        snapshot.mkdir(mode=0o700)
        for at, entry in enumerate(entries):
            if entry.source:
                os.link(entry.source, snapshot / str(at))
                held[at] = replace(entry, source=str(snapshot / str(at)))
    return held
