"""Keeping a launch's files. A job has one checkpoint at a time, which a newer one replaces in one step."""

from pathlib import Path

from django.db import transaction
from django.db.models import F, QuerySet

from fleet.core import blobs, notify, sql
from fleet.core.locking import exclusive, for_one_row
from fleet.core.resumable import Whole
from fleet.jobs.models import Artifact, Attempt, Job, Launch, Upload
from gpufleet.states import JobState
from gpufleet.wire import EXAMPLES, OUTPUT

CHECKPOINT = "checkpoint"
# Every other area holds a checkpoint, or a draft of one.
RESULTS = (OUTPUT, EXAMPLES)


def stored_path(launch: Launch, path: str) -> str:
    """Return a file's path among its job's. In a gang, each rank but the first has a folder of its own."""
    return f"rank-{launch.rank}/{path}" if launch.rank else path


def own_path(file: Artifact) -> str:
    """Undo `stored_path`."""
    return file.path.removeprefix(stored_path(file.launch, ""))


def outputs_of(jobs: QuerySet[Job]) -> QuerySet[Artifact]:
    """Find the files that these jobs' successful attempts wrote."""
    of_them = {"launch__attempts__job__in": jobs, "launch__attempts__state": JobState.SUCCEEDED}
    return Artifact.objects.filter(**of_them, area=OUTPUT).annotate(job_id=F("launch__attempts__job"))


def add(launch: Launch, area: str, path: str, whole: Whole, received: Path | None) -> None:
    """Register a file, off the lock. With no `received` file, the launch has sent these bytes before."""
    row = Artifact(
        launch=launch, area=area, path=stored_path(launch, path), sha256=whole.sha256, size_bytes=whole.size
    )
    if area == EXAMPLES:
        with exclusive():
            drop(launch.artifacts.filter(area=area).exclude(sha256=whole.sha256))
    with blobs.nothing_deleted():
        if received:
            blobs.keep(received, whole.sha256)
        with for_one_row():
            Artifact.objects.bulk_create(
                [row],
                update_conflicts=True,
                unique_fields=["launch", "area", "path"],
                update_fields=["sha256", "size_bytes"],
            )
    if area == EXAMPLES:
        notify.changed(f"job.{launch.job.pk}")


def seal(launch: Launch, draft: str) -> None:
    """Make a draft the job's checkpoint, unless its attempt was given up and has a successor."""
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
    if set(sql.column(Attempt, "launches__artifacts__area", job=job_id)) - {None, *RESULTS}:
        drop(Artifact.objects.filter(launch__attempts__job=job_id).exclude(area__in=RESULTS))


def drop(found: QuerySet[Artifact]) -> None:
    """Delete the rows, and after the commit the blobs that no other row names."""
    digests = set(found.values_list("sha256", flat=True))
    if digests:
        found.delete()
        transaction.on_commit(lambda: delete_unused(digests))


def delete_unused(digests: set[str]) -> None:
    """Delete the blobs that no row names. During a backup or an upload, note them for the next call."""
    notes = blobs.stored("to-delete")
    with exclusive(), blobs.deleting() as may_delete:
        if not may_delete:
            notes.mkdir(parents=True, exist_ok=True)
            for digest in digests:
                (notes / digest).touch()
            return
        digests = digests | {note.name for note in notes.glob("*")}
        used = {*sql.column(Artifact, "sha256", sha256=digests), *sql.column(Upload, "pk", pk=digests)}
        for digest in digests:
            if digest not in used:
                blobs.blob_path(digest).unlink(missing_ok=True)
            (notes / digest).unlink(missing_ok=True)


def delete_put_off() -> None:
    delete_unused(set())
