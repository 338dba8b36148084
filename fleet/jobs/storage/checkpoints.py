"""A job's one checkpoint, which a newer one replaces in one step.

Each node of a gang sends its own part. Parts that belong together replace the old ones together, so that
the checkpoint is never half of one save and half of another.
"""

from django.db.models import QuerySet

from fleet.core import notify
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.jobs.models import Artifact, Job, Launch
from fleet.jobs.storage.artifacts import CHECKPOINT, RESULTS, drop, stored_path
from gpufleet import wire
from gpufleet.states import JobState

# How many of a node's saves may wait for the other nodes' parts.
MOST_WAITING = 3


def drafts_of(launch: Launch) -> list[str]:
    """List the launch's sealed drafts, oldest first."""
    return sorted(area for area in launch.sealed if area != wire.WORKDIR)


def is_closed(launch: Launch, area: str) -> bool:
    """Tell whether this draft or a newer one is sealed, so that a late request must not add to it."""
    return area.startswith("draft-") and area <= max(drafts_of(launch), default="")


def seal(launch: Launch, area: str, told: wire.Seal) -> None:
    """Record that an area is whole. A draft becomes the checkpoint, unless a later attempt has begun."""
    with exclusive():
        launch.refresh_from_db()
        files = launch.artifacts.filter(area=area)
        if area != wire.WORKDIR and _is_superseded(launch):
            drop(files)
        elif told.files is None:
            _promote(launch, area, keep_newer=False)
        elif not is_closed(launch, area):
            if (count := files.count()) < told.files:
                raise Refusal(f"The server has {count} of its {told.files} files.")
            launch.sealed[area] = told.removed if area == wire.WORKDIR else told.folder
            if area != wire.WORKDIR:
                _promote_if_whole(launch, area)
            launch.save(update_fields=["sealed"])


def discard(launch: Launch, draft: str) -> None:
    with exclusive():
        launch.refresh_from_db()
        if draft not in launch.sealed:
            drop(launch.artifacts.filter(area=draft))


def _is_superseded(launch: Launch) -> bool:
    job = Job.objects.get(pk=launch.job.pk)
    is_old = job.attempts.filter(number__gt=launch.attempt.number).exists()
    return launch.abandoned or is_old or job.state == JobState.SUCCEEDED


def _promote_if_whole(launch: Launch, draft: str) -> None:
    folder = launch.sealed[draft]
    others = list(launch.attempt.launches.exclude(pk=launch.pk)) if launch.job.merges_files else []
    parts = {
        part: area for part in (*others, launch) for area in drafts_of(part) if part.sealed[area] == folder
    }
    if all(part in parts for part in _partners(launch, others, folder)):
        for part, area in parts.items():
            _promote(part, area, keep_newer=True)
    for old in drafts_of(launch)[:-MOST_WAITING]:
        drop(launch.artifacts.filter(area=old))
        del launch.sealed[old]


def _partners(launch: Launch, others: list[Launch], folder: str) -> list[Launch]:
    """Find the gang's other launches whose parts this one must wait for.

    At the end, that is all that have a part in the checkpoint. For a save that is sent while the job runs,
    it is those whose part lies in the same subfolder as this launch's.
    """
    own = _tops(launch) if others else set()
    return [other for other in others if (tops := _tops(other)) and (not folder or tops & own)]


def _of_rank(launch: Launch) -> QuerySet[Artifact]:
    return Artifact.objects.filter(launch__attempts__job=launch.job, launch__rank=launch.rank)


def _tops(launch: Launch) -> set[str]:
    """Return the names at the top of this rank's part of the checkpoint."""
    paths = _of_rank(launch).filter(area=CHECKPOINT).values_list("path", flat=True)
    return {path.removeprefix(stored_path(launch, "")).partition("/")[0] for path in paths}


def _promote(launch: Launch, draft: str, keep_newer: bool) -> None:
    new = launch.artifacts.filter(area=draft)
    if new.exists():
        old = _of_rank(launch).exclude(area__in=RESULTS).exclude(launch=launch, area=draft)
        drop(old.exclude(launch=launch, area__gt=draft) if keep_newer else old)
        new.update(area=CHECKPOINT)
        notify.changed(f"job.{launch.job.pk}")
