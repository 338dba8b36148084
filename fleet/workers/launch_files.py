"""The files that a launch starts with: what its job saved before, and its parents' artifacts."""

from collections.abc import Collection

from django.db.models import QuerySet

from fleet.jobs.models import Artifact, Job, Launch
from fleet.jobs.storage import artifacts, inherited, resuming
from gpufleet import wire

_FOLDERS = {artifacts.CHECKPOINT: "checkpoint", wire.WORKDIR: "code"}


def files_for(launch: Launch) -> list[wire.File]:
    job, found = launch.job, dict[str, wire.File]()
    is_current = launch.node.facts.get("keeps_workdir")

    def add(path: str, file: Artifact, **more: object) -> None:
        if is_current or not file.is_only_a_link:
            shown = {name: getattr(file, name) for name in ("sha256", "executable", "modified_ns", "link")}
            found[path] = wire.File(path=path, size=file.size_bytes, **shown, **more)

    for path, file in resuming.saved_files(job, launch.attempt.number) if launch.attempt.number > 1 else ():
        area, _, within = path.partition("/")
        path, borrowed = f"{_FOLDERS[area]}/{within}", file.launch.rank != launch.rank
        if not borrowed or (job.merges_files and is_current and path not in found):
            add(
                path,
                file,
                borrowed=borrowed,
                real_path=file.real_path and f"{_FOLDERS[area]}/{file.real_path}",
            )
    for path, file in inherited.of(job).files.items():
        if f"code/{path}" not in found:
            add(f"code/{path}", file, borrowed=True, real_path=file.real_path and f"code/{file.real_path}")
    for file in _of_parents(job).iterator():
        if not (inherited.applies_to(job) and file.area == wire.WORKDIR):
            add(f"inputs/{file.job_id}/{file.path}", file)  # type: ignore[attr-defined]
    for folder, files in job.handler.inputs(job).items():
        for file in files:
            add(f"inputs/{folder}/{file.path}", file)
    return list(found.values())


def may_fetch(launch: Launch, hashes: Collection[str]) -> bool:
    job = launch.job
    others = set(hashes) - job.parsed.uploads.keys()
    if others:
        others -= artifacts.sizes_of(launch, others).keys()
    if others:
        others -= set(_of_parents(job).filter(sha256__in=others).values_list("sha256", flat=True))
    if others and inherited.applies_to(job):
        left = artifacts.last_outputs_of(list(inherited.ancestors(job))).filter(sha256__in=others)
        others -= set(left.values_list("sha256", flat=True))
    return not others or others <= {
        file.sha256 for files in job.handler.inputs(job).values() for file in files
    }


def _of_parents(job: Job) -> QuerySet[Artifact]:
    if not job.parsed.parents:
        return Artifact.objects.none()
    parents = Job.objects.filter(pk__in=job.parsed.parents).only("owner", "project")
    readable = [one.pk for one in parents if one.is_open_to(job.owner)]
    return artifacts.last_outputs_of(readable)
