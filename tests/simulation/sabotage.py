"""Bugs to plant in the product, to show that the simulation finds such bugs."""

from fleet import submission
from fleet.cluster import reservations
from fleet.inventory import invalidation
from fleet.jobs.storage import log_files
from worker.launch.file_sender import FileSender
from worker.supervisor import main
from worker.supervisor.folder import LaunchFolder


def _append_blindly(launch, stream, chunk, final, append=log_files.append):
    return append(
        launch, stream, chunk.model_copy(update={"offset": log_files.size_of(launch, stream)}), final
    )


def _forget_the_start(folder, name, has=LaunchFolder.has):
    return name not in ("started", "exit") and has(folder, name)


def _send_all_but_one(sender, area, group, total_bytes, outcomes, send=FileSender._send_group):
    send(sender, area, group[1:], total_bytes, outcomes)


BUGS = {
    "no-lease": (main, "last_contact_s", lambda path: float("inf")),
    "no-record-of-start": (LaunchFolder, "has", _forget_the_start),
    "no-idempotency": (submission, "_sent_before", lambda *_: None),
    "blind-append": (log_files, "append", _append_blindly),
    "no-release": (reservations, "release", lambda launch: None),
    "one-file-short": (FileSender, "_send_group", _send_all_but_one),
    "stale-nodes": (invalidation, "_revise", lambda node_ids: None),
}
