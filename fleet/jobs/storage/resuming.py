"""What a job's next attempt gets back: its checkpoint, and with `resume_workdir` its working folder."""

import re
from collections.abc import Iterator

from django.db.models import F

from fleet.jobs.models import Artifact, Attempt, Job, Launch
from fleet.jobs.storage.artifacts import CHECKPOINT, own_path
from gpufleet.errors import InvalidInput
from gpufleet.wire import LAST_DRAFT, WORKDIR


def workdir_attempt(job: Job, before: int) -> Attempt | None:
    """Find the latest attempt whose working folders all arrived whole, if the job resumes from them."""
    if not job.parsed.resume_workdir:
        return None
    for attempt in job.attempts.filter(number__lt=before).order_by("-number").prefetch_related("launches"):
        needed = attempt.request["nodes"] if job.merges_files else 1
        if all(WORKDIR in launch.sealed for launch in attempt.launches.all() if launch.rank < needed):
            return attempt
    return None


def saved_files(job: Job, before: int) -> Iterator[tuple[str, Artifact]]:
    """Yield what the attempts before this one saved, each under `checkpoint/` or `workdir/`."""
    rows = Artifact.objects.select_related("launch").order_by("launch__rank", "pk")
    of_job = rows.filter(launch__attempts__job=job).annotate(number=F("launch__attempts__number"))
    found = [(CHECKPOINT, of_job.filter(area=CHECKPOINT, number__lt=before))]
    if attempt := workdir_attempt(job, before):
        found.append((WORKDIR, of_job.filter(area=WORKDIR, number=attempt.number)))
    for area, files in found:
        for file in files.iterator():
            top, _, within = own_path(file).partition("/")
            path = f"{area}/{own_path(file) if area == CHECKPOINT else within}"
            is_left_out = any(file.number <= last and _holds(one, path) for one, last in job.left_out.items())
            if not is_left_out and (area == CHECKPOINT or top.startswith(WORKDIR)):
                yield path, file


def removed_code(launch: Launch) -> list[str]:
    """List the files of its code that this rank had deleted, in the working folder that comes back."""
    job, attempt = launch.job, workdir_attempt(launch.job, launch.attempt.number)
    if not (attempt and (part := attempt.launches.filter(rank=launch.rank).first())):
        return []
    undone = [one for one, last in job.left_out.items() if attempt.number <= last]
    removed = part.sealed.get(WORKDIR, [])
    return [path for path in removed if not any(_holds(one, f"{WORKDIR}/{path}") for one in undone)]


def _holds(folder: str, path: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder}/")


def leaving_out(job: Job, fresh: bool, without: list[str]) -> dict[str, int]:
    """Return the job's new `left_out`, or raise `InvalidInput` for a path that it did not save."""
    last, found = job.attempts.count(), [""] * fresh
    saved = [path for path, _ in saved_files(job, last + 1)] if without else []
    for given in without:
        name = re.sub(r"^(\./)?(rank-\d+/)?", "", given).strip("/")
        meant = [one for one in (name, f"{CHECKPOINT}/{name}", f"{WORKDIR}/{name}") if name]
        if not (held := [one for one in meant if any(_holds(one, path) for path in saved)]):
            some = ", ".join(sorted({"/".join(path.split("/")[:3]) for path in saved})[:10])
            there = f"it has {some}" if some else "nothing of it comes back anyway"
            raise InvalidInput(("without", f"job {job.pk} would not get {given!r:.80} back; {there}"))
        found += held
    return {**job.left_out, **dict.fromkeys(found, last)}


def notices(launch: Launch) -> Iterator[str]:
    """Tell a restarted job what it does and does not get back."""
    job, number = launch.job, launch.attempt.number
    last = job.attempts.filter(number__lt=number).exclude(started_at=None).order_by("number").last()
    if last is None or job.left_out.get("", 0) >= last.number or not job.handler.keeps_workdir:
        return
    lost = [part.node.name for part in last.launches.all() if LAST_DRAFT not in part.sealed]
    if lost and job.merges_files and any(path.startswith(CHECKPOINT) for path, _ in saved_files(job, number)):
        yield (
            f"What attempt {last.number} last saved on {', '.join(lost)} did not arrive. It gets the newest "
            "checkpoint that did; if that lacks a part, `gpufleet retry --fresh` starts without it."
        )
    if job.parsed.workdir:
        return
    if not job.parsed.resume_workdir:
        yield (
            f"Attempt {number} starts in a clean folder. With `resume_workdir: true` it would get back "
            "what the job wrote there."
        )
    elif (source := workdir_attempt(job, number)) is None or source.number <= job.left_out.get("", 0):
        yield f"Attempt {number} starts in a clean folder, as no earlier one's reached the server whole."
    else:
        late = f" That of attempt {last.number} did not reach the server whole." * (
            source.number < last.number
        )
        count = sum(path.startswith(WORKDIR) for path, _ in saved_files(job, number))
        files = f"{count:,} file{'s' * (count != 1)}"
        yield f"Attempt {number} gets {files} back from the working folder of attempt {source.number}.{late}"
