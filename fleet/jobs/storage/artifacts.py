"""Keeping a launch's files. A job has one checkpoint at a time, which a newer one replaces in one step."""

from pathlib import Path

from django.db import transaction
from django.db.models import QuerySet

from fleet.core import blobs, notify, sql
from fleet.core.locking import exclusive
from fleet.core.resumable import Whole
from fleet.jobs.models import Artifact, Attempt, Launch, Upload
from fleet.jobs.models.launches import launch_ids_of
from gpufleet.wire import EXAMPLES, OUTPUT

CHECKPOINT = "checkpoint"
# Every other area holds a checkpoint, or a draft of one.
RESULTS = (OUTPUT, EXAMPLES)


def stored_path(launch: Launch, path: str) -> str:
    """In a gang, each rank but the first has a folder of its own among the job's files."""
    return f"rank-{launch.rank}/{path}" if launch.rank else path


def own_path(file: Artifact) -> str:
    return file.path.removeprefix(stored_path(file.launch, ""))


def add(launch: Launch, area: str, path: str, whole: Whole, arrived: Path | None) -> None:
    """With nothing `arrived`, the launch has sent these bytes before."""
    with exclusive():
        if arrived:
            blobs.keep(arrived, whole.sha256)
        fields = {"sha256": whole.sha256, "size_bytes": whole.size}
        if area == EXAMPLES:
            drop(launch.artifacts.filter(area=area).exclude(path=path, sha256=whole.sha256))
            notify.changed(f"job.{launch.job.pk}")
        Artifact.objects.update_or_create(
            launch=launch, area=area, path=stored_path(launch, path), defaults=fields
        )


def seal(launch: Launch, draft: str) -> None:
    """An attempt that was given up can't replace what its successor goes on from."""
    with exclusive():
        launch.refresh_from_db()
        new = launch.artifacts.filter(area=draft)
        if launch.abandoned:
            drop(new)
        elif new.exists():
            of_rank = Artifact.objects.filter(launch__attempts__job=launch.job, launch__rank=launch.rank)
            drop(of_rank.exclude(area__in=[*RESULTS, draft]))
            new.update(area=CHECKPOINT)
            notify.changed(f"job.{launch.job.pk}")


def drop_checkpoints(job_id: int) -> None:
    launches = launch_ids_of(*sql.column(Attempt, "pk", job=job_id))
    if sql.exists(Artifact, launch=launches):
        drop(Artifact.objects.filter(launch__in=launches).exclude(area__in=RESULTS))


def drop(found: QuerySet[Artifact]) -> None:
    digests = set(found.values_list("sha256", flat=True))
    if digests:
        found.delete()
        transaction.on_commit(lambda: delete_unused(digests))


def delete_unused(digests: set[str]) -> None:
    """While a backup runs, they are only noted, for `delete_put_off`."""
    with exclusive(), blobs.deleting() as may_delete:
        used = {*sql.column(Artifact, "sha256", sha256=digests), *sql.column(Upload, "pk", pk=digests)}
        for digest in digests:
            note = blobs.stored(f"to-delete/{digest}")
            if digest in used or may_delete:
                if digest not in used:
                    blobs.blob_path(digest).unlink(missing_ok=True)
                note.unlink(missing_ok=True)
            else:
                note.parent.mkdir(exist_ok=True)
                note.touch()


def delete_put_off() -> None:
    if digests := {note.name for note in blobs.stored("to-delete").glob("*")}:
        delete_unused(digests)
