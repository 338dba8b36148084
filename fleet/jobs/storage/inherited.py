"""What a batch script finds in its folder of the jobs before it, as it would on a shared disk."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any

from fleet.jobs.models import Artifact, Job
from fleet.jobs.storage import artifacts
from gpufleet.wire import WORKDIR


def applies_to(job: Job) -> bool:
    return bool(job.parsed.slurm and job.parsed.parents and not job.parsed.workdir)


def _parents(job: Job) -> set[int]:
    return {int(pk) for key in ("after", "after_any") for pk in job.spec.get(key, ())}


def ancestors(job: Job) -> dict[int, Job]:
    """Return the jobs that it runs after, directly or through others, in the order that they ended."""
    found: dict[int, Job] = {}
    wanted = set(job.parsed.parents)
    while wanted := wanted - found.keys():
        parents = Job.objects.filter(pk__in=wanted).only("owner", "project", "spec", "ended_at")
        found |= (readable := {one.pk: one for one in parents if one.is_open_to(job.owner)})
        wanted = {pk for one in readable.values() for pk in _parents(one)}
    return {
        pk: found[pk] for pk in sorted(found, key=lambda pk: (found[pk].ended_at or job.submitted_at, pk))
    }


@dataclass
class Inherited:
    files: dict[str, Artifact] = field(default_factory=dict)
    clashes: set[str] = field(default_factory=set)
    """Paths that several jobs wrote without seeing each other's. Each earlier copy is PATH.from-job-ID."""


def of(job: Job) -> Inherited:
    """Lay the working folders of the jobs before it over each other."""
    found, before = Inherited(), ancestors(job) if applies_to(job) else {}
    order, writers = {pk: at for at, pk in enumerate(before)}, dict[str, int]()

    def place(file: Any) -> tuple[int, int]:
        return order[file.job_id], -file.launch.rank

    @cache
    def seen_by(pk: int) -> set[int]:
        seen, wanted = {pk}, _parents(before[pk])
        while wanted := (wanted & before.keys()) - seen:
            seen |= wanted
            wanted = {parent for one in wanted for parent in _parents(before[one])}
        return seen

    rows = (
        artifacts.last_outputs_of(list(before)).filter(area=WORKDIR).select_related("launch")
        if before
        else ()
    )
    for (at, _), same in groupby(sorted(rows, key=place), place):
        pk, of_a_launch = list(before)[at], list(same)
        for path in of_a_launch[0].launch.sealed.get(WORKDIR, ()):
            found.files.pop(path, None)
        for file in of_a_launch:
            top, _, path = artifacts.own_path(file).partition("/")
            if top != WORKDIR:
                continue
            if (
                (hidden := found.files.get(path))
                and hidden.sha256 != file.sha256
                and writers[path] not in seen_by(pk)
            ):
                hidden.real_path, writers[f"{path}.from-job-{writers[path]}"] = "", pk
                found.files[f"{path}.from-job-{writers[path]}"] = hidden
                found.clashes.add(path)
            found.files[path], writers[path] = file, pk
    return found


def notices(job: Job) -> Iterator[str]:
    for path in sorted(of(job).clashes)[:10]:
        yield (
            f"Several jobs before it wrote {path}, each in a folder of its own. It has the last one's; the "
            f"others are {path}.from-job-ID. Give each job its own file."
        )
