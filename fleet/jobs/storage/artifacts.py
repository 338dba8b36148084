"""Registering and deleting a launch's files."""

import contextlib
import hashlib
from collections.abc import Collection
from pathlib import Path
from uuid import UUID

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import F, Max, QuerySet, Sum

from fleet.core import blobs, disk, notify, resumable, sql
from fleet.core.locking import exclusive, for_one_row
from fleet.core.resumable import Whole
from fleet.jobs.models import Artifact, Attempt, Job, Launch, Upload
from gpufleet import wire
from gpufleet.errors import InvalidInput
from gpufleet.files import relative_parts
from gpufleet.states import JobState
from gpufleet.wire import EXAMPLES, OUTPUT, WORKDIR

CHECKPOINT = "checkpoint"
LISTED = (OUTPUT, WORKDIR)
# Every other area holds a checkpoint, or a draft of one.
RESULTS = (*LISTED, EXAMPLES)
DELETED_AT_ONCE = 500
_DETAILS = ("executable", "modified_ns", "link", "real_path")


def stored_path(launch: Launch, path: str) -> str:
    """Return a file's path among its job's. In a gang, each rank but the first has a folder of its own."""
    return f"rank-{launch.rank}/{path}" if launch.rank else path


def own_path(file: Artifact) -> str:
    """Undo `stored_path`."""
    return file.path.removeprefix(stored_path(file.launch, ""))


def outputs_of(jobs: QuerySet[Job]) -> QuerySet[Artifact]:
    """Find the files that these jobs' successful attempts wrote."""
    of_them = {"launch__attempts__job__in": jobs, "launch__attempts__state": JobState.SUCCEEDED}
    return Artifact.objects.filter(**of_them, area__in=LISTED).annotate(job_id=F("launch__attempts__job"))


def last_outputs_of(job_ids: Collection[int]) -> QuerySet[Artifact]:
    """Find the files that these jobs' latest attempts wrote, however those ended."""
    latest = Attempt.objects.filter(job__in=job_ids).order_by().values("job").annotate(last=Max("pk"))
    found = Artifact.objects.filter(launch__attempts__in=latest.values("last"), area__in=LISTED)
    return found.annotate(job_id=F("launch__attempts__job"))


def _launches_of_its_job(launch: Launch) -> list[UUID]:
    if launch.attempt.number == launch.attempt.request["nodes"] == 1:
        return [launch.pk]
    return list(Launch.objects.filter(attempts__job=launch.job).values_list("pk", flat=True))


def sizes_of(launch: Launch, hashes: Collection[str]) -> dict[str, int]:
    """Find the contents that the launch's own job has sent. A hash never stands for another job's file."""
    found = Artifact.objects.filter(sha256__in=hashes, launch__in=_launches_of_its_job(launch))
    return dict(found.values_list("sha256", "size_bytes").distinct())


def add(launch: Launch, area: str, path: str, whole: Whole) -> None:
    """Register a file whose blob is in the store. Call within `blobs.nothing_deleted`."""
    if area == EXAMPLES:
        with exclusive():
            drop(launch.artifacts.filter(area=area).exclude(sha256=whole.sha256))
    path = stored_path(launch, path)
    _save([Artifact(launch=launch, area=area, path=path, sha256=whole.sha256, size_bytes=whole.size)], ())
    if area == EXAMPLES:
        notify.changed(f"job.{launch.job.pk}")


def add_manifest(launch: Launch, area: str, manifest: wire.Manifest) -> list[str]:
    """Register the files whose contents are here, off the lock. Return the hashes that are not."""
    for file in manifest.files:
        relative_parts(file.path)
        if "\0" in file.link + file.real_path or file.size is None:
            raise InvalidInput(("files", f"{file.path!r:.80} has no size, or a NUL in its link"))
    given = {hashlib.sha256(data).hexdigest(): data for data in manifest.contents}
    wanted = {file.sha256: file.size or 0 for file in manifest.files}
    with blobs.nothing_deleted():
        sizes = sizes_of(launch, wanted.keys() - given.keys()) if wanted.keys() - given.keys() else {}
        _check_room(launch, {one: size for one, size in wanted.items() if one not in sizes}, manifest)
        given = {sha256: data for sha256, data in given.items() if sha256 in wanted}
        blobs.keep_small(given)
        sizes |= {sha256: len(data) for sha256, data in given.items()}
        rows = {
            file.path: Artifact(
                launch=launch,
                area=area,
                path=stored_path(launch, file.path),
                sha256=file.sha256,
                size_bytes=sizes[file.sha256],
                **{name: getattr(file, name) for name in _DETAILS},
            )
            for file in manifest.files
            if file.sha256 in sizes
        }
        _save(list(rows.values()), _DETAILS)
    return [sha256 for sha256 in wanted if sha256 not in sizes]


def _check_room(launch: Launch, new: dict[str, int], manifest: wire.Manifest) -> None:
    """Refuse a batch that does not fit, or the first of an area that can't, as it would crowd others out."""
    large = [Whole(sha256=one, size=size) for one, size in new.items() if size > wire.SMALL_FILE_BYTES]
    begun = sum(resumable.received_bytes(launch.pk.hex, whole) for whole in large)
    needed = sum(new.values())
    if manifest.bytes_to_come > max(needed, disk.room_bytes()):
        stored = Artifact.objects.filter(launch__in=_launches_of_its_job(launch))
        needed = max(needed, manifest.bytes_to_come - (stored.aggregate(all=Sum("size_bytes"))["all"] or 0))
    disk.check_room(needed - begun)


def _save(rows: list[Artifact], details: tuple[str, ...]) -> None:
    with for_one_row() if rows else contextlib.nullcontext():
        Artifact.objects.bulk_create(
            rows,
            update_conflicts=True,
            unique_fields=["launch", "area", "path"],
            update_fields=["sha256", "size_bytes", *details],
        )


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
    """Delete the blobs that no row names. During a backup, an upload or an outage, note them for later."""
    notes, left = blobs.stored("to-delete"), sorted(digests)
    notes.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OperationalError, InterfaceError):
        while left and _delete_some(left[-DELETED_AT_ONCE:], notes):
            del left[-DELETED_AT_ONCE:]
    for digest in left:
        (notes / digest).touch()


def _delete_some(digests: list[str], notes: Path) -> bool:
    with exclusive(), blobs.deleting() as may_delete:
        if not may_delete:
            return False
        used = {*sql.column(Artifact, "sha256", sha256=digests), *sql.column(Upload, "pk", pk=digests)}
        for digest in set(digests) - used:
            # Only moved under the lock, as freeing a large file's blocks takes long.
            with contextlib.suppress(FileNotFoundError):
                blobs.blob_path(digest).replace(notes / digest)
    for digest in digests:
        (notes / digest).unlink(missing_ok=True)
    return True


def delete_put_off() -> None:
    if digests := {note.name for note in blobs.stored("to-delete").glob("*")}:
        delete_unused(digests)
