"""Keeping a launch's files. A job has one checkpoint at a time, which a newer one replaces in one step."""

from pathlib import Path

from django.db import transaction
from django.db.models import QuerySet

from fleet import news
from fleet.jobs.models import Artifact, Launch, Upload
from fleet.locking import exclusive
from fleet.web import files
from fleet.web.resumable import Whole
from gpufleet.wire import OUTPUT

CHECKPOINT = "checkpoint"


def stored_path(launch: Launch, path: str) -> str:
    """In a gang, each rank but the first has a folder of its own among the job's files."""
    return f"rank-{launch.rank}/{path}" if launch.rank else path


def own_path(file: Artifact) -> str:
    return file.path.removeprefix(stored_path(file.launch, ""))


def add(launch: Launch, area: str, path: str, whole: Whole, arrived: Path | None) -> None:
    """With nothing `arrived`, the launch has sent these bytes before."""
    with exclusive():
        if arrived:
            files.keep(arrived, whole.sha256)
        fields = {"sha256": whole.sha256, "size_bytes": whole.size}
        Artifact.objects.update_or_create(
            launch=launch, area=area, path=stored_path(launch, path), defaults=fields
        )


def seal(launch: Launch, draft: str) -> None:
    """An attempt that was given up can't replace what its successor goes on from."""
    with exclusive():
        launch.refresh_from_db()
        new = launch.artifacts.filter(area=draft)
        if launch.abandoned:
            _drop(new)
        elif new.exists():
            of_rank = Artifact.objects.filter(launch__attempts__job=launch.job, launch__rank=launch.rank)
            _drop(of_rank.exclude(area__in=[OUTPUT, draft]))
            new.update(area=CHECKPOINT)
            news.changed(f"job.{launch.job.pk}")


def drop_checkpoints(job_id: int) -> None:
    _drop(Artifact.objects.filter(launch__attempts__job=job_id).exclude(area=OUTPUT))


def _drop(rows: QuerySet[Artifact]) -> None:
    digests = set(rows.values_list("sha256", flat=True))
    if digests:
        rows.delete()
        transaction.on_commit(lambda: _delete_unused(digests))


def _delete_unused(digests: set[str]) -> None:
    with exclusive():
        for digest in digests:
            if not (
                Artifact.objects.filter(sha256=digest).exists() or Upload.objects.filter(pk=digest).exists()
            ):
                files.blob_path(digest).unlink(missing_ok=True)
