"""Checking a job, and storing it or showing what would happen to it."""

import contextlib
import hashlib
import json
from typing import TypeVar

from fleet import lifecycle
from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.adapters import memory_estimates, registry
from fleet.cluster import intervals, to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.core import sql
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import datasets
from fleet.jobs.models import Job, MemoryEstimate, Project, Sweep
from fleet.jobs.storage import uploads
from fleet.lifecycle import permissions
from fleet.notifications import outbox
from fleet.planning import dry_run, resource_requests
from fleet.planning.resource_requests import Hardware
from fleet.vault import job_secrets
from gpufleet import describe, schemas, sweeps, trainer_versions
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec, Resources

Sent = TypeVar("Sent", Job, Sweep)


def submit(owner: User, spec: JobSpec, key: str = "", by: User | None = None) -> Job:
    """Once this returns, the job is on disk. The same `key` gives the same job again."""
    if spec.sweep:
        raise InvalidInput(("sweep", "makes several jobs; send it to POST /api/v1/sweeps"))
    if earlier := _sent_before(Job, owner, spec, key):
        return earlier
    _check_names(owner, spec)
    uploads.check(owner, spec)
    [(job, notes)] = _drafts(owner, [spec])
    job.idempotency_key = key
    with exclusive():
        if earlier := _sent_before(Job, owner, spec, key):
            return earlier
        _store(job, notes)
        audit.record(by or owner, f"Submitted job {job.pk}" + (f" for {owner}" if by and by != owner else ""))
    return job


def submit_sweep(owner: User, spec: JobSpec, key: str = "") -> Sweep:
    """All of its jobs are stored, or none."""
    if not spec.sweep:
        raise InvalidInput(("sweep", "is required; give values to try, such as {lr: [1e-4, 3e-4]}"))
    if earlier := _sent_before(Sweep, owner, spec, key):
        return earlier
    _check_names(owner, spec)
    variants = list(spec.variants())
    for _, variant in variants:
        uploads.check(owner, variant)
    drafts = _drafts(owner, [variant for _, variant in variants])
    for (point, variant), (job, _) in zip(variants, drafts, strict=True):
        job.name, job.params = variant.name or f"{_default_name(spec)} {sweeps.label(point)}"[:200], point
        job.is_named &= not any(key.startswith("env.") for key in point)
    with exclusive():
        if earlier := _sent_before(Sweep, owner, spec, key):
            return earlier
        name = spec.name or _default_name(spec)
        sweep = owner.sweeps.create(
            name=name,
            project=_project(spec.project),
            max_parallel=spec.max_parallel,
            spec=spec.to_json(),
            idempotency_key=key,
        )
        for job, notes in drafts:
            job.sweep = sweep
            _store(job, notes)
        audit.record(owner, f"Submitted sweep {sweep.pk}, of {len(drafts)} jobs")
    return sweep


def _check_names(owner: User, spec: JobSpec) -> None:
    permissions.check_project(owner, spec.project)
    job_secrets.values_for(owner, spec)
    outbox.check_known(spec.notify)


def _store(job: Job, notes: list[str]) -> None:
    job.project = _project(job.parsed.project)
    uploads.renew(job.parsed)
    if job.estimate and job.estimate.pk is None:
        # Another job of the sweep may have asked the same meanwhile.
        job.estimate = (
            MemoryEstimate.objects.filter(key=job.estimate.key, answer__isnull=True).first() or job.estimate
        )
        job.estimate.save()
        job.estimate_id = job.estimate.pk
    lifecycle.enqueue(job, job.parsed.after, notes)
    if job.estimate and not job.memory:
        memory_estimates.catch_up(job)
        job.refresh_from_db()


def _project(name: str) -> Project:
    return sql.first(Project, name=name) or Project.objects.create(name=name)


def preview(owner: User, spec: JobSpec) -> schemas.Preview:
    """Stores nothing, and needs nothing to have been uploaded yet."""
    _check_names(owner, spec)
    variants = [variant for _, variant in spec.variants()] if spec.sweep else [spec]
    [(job, notes)] = _drafts(owner, variants[:1])
    if spec.sweep:
        notes.append(f"This is the first of the sweep's {len(variants)} jobs.")
    if job.estimate and not job.memory:
        notes.append("Once it is submitted, a node estimates its memory.")
    answer = dry_run.of(job)
    answer.notes[:0], answer.on_cpu = notes, job.trains_on_cpu
    return answer


def fingerprint(spec: JobSpec) -> str:
    return hashlib.sha256(json.dumps(spec.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()


def _sent_before(model: type[Sent], owner: User, spec: JobSpec, key: str) -> Sent | None:
    # Saying that the key is not empty lets the database use the index of keys.
    earlier = (
        model.objects.filter(owner=owner, idempotency_key=key).exclude(idempotency_key="").first()
        if key
        else None
    )
    if earlier and fingerprint(JobSpec.parse(earlier.spec)) != fingerprint(spec):
        what = f"{earlier._meta.verbose_name} {earlier.pk}"
        raise Refusal(f"Idempotency-Key: was used for {what}, which differs from this one; send a new key")
    return earlier


def _drafts(owner: User, specs: list[JobSpec]) -> list[tuple[Job, list[str]]]:
    """Nothing is refused, and nothing chosen for the user, but by the whole fleet as it is now."""
    asked = [spec.resources or Resources() for spec in specs]
    needs_all = specs[0].adapter or any(one.node or one.vram == "auto" for one in asked)
    if intervals.enrolled_nodes() > resource_requests.SAMPLED and not needs_all:
        with contextlib.suppress(InvalidInput):
            return [_draft(owner, spec, Hardware.sample()) for spec in specs]
    hardware = Hardware.of(load_fleet())
    return [_draft(owner, spec, hardware) for spec in specs]


def _draft(owner: User, spec: JobSpec, hardware: Hardware) -> tuple[Job, list[str]]:
    """An unsaved job, and notes for its owner."""
    if unknown := set(spec.after) - set(sql.column(Job, "pk", pk=list(spec.after))):
        raise InvalidInput(("after", f"there is no job {min(unknown)}; `gpufleet jobs` lists them"))
    if spec.adapter and spec.adapter.init_from:
        registry.check_start(owner, spec.adapter)
    datasets.check_known(spec.all_datasets)
    if spec.kind == "hold":
        permissions.check_hold(owner, "time_limit", spec.time_limit or 0)
    job = Job(
        owner=owner,
        name=spec.name or _default_name(spec),
        is_named=bool(spec.name) or spec.kind in ("adapter", "hold"),
        kind=spec.kind,
        spec=spec.to_json(),
        priority=permissions.priority_of(owner, spec),
    )
    job.parsed = spec
    sized = (
        memory_estimates.size(job, hardware)
        if spec.adapter
        else resource_requests.as_asked(job, hardware.nodes)
    )
    sized.notes += _on_older_workers(spec, hardware)
    if not spec.wait_for_hardware and (misfit := hardware.misfit(sized.request)):
        advice = "To queue it all the same, set wait_for_hardware: true."
        raise InvalidInput(
            (f"resources.{misfit.field}".rstrip("."), " ".join([misfit.message, *sized.notes, advice]))
        )
    job.request = to_scheduler.write_request(sized.request)
    if job.trains_on_cpu:
        sized.notes.insert(0, describe.on_cpu(job.spec))
    if spec.ignored_variables:
        sized.notes.append(
            f"env: gpufleet sets {', '.join(spec.ignored_variables)} itself, so yours is ignored."
        )
    return job, sized.notes


def _on_older_workers(spec: JobSpec, hardware: Hardware) -> list[str]:
    """Name the nodes that its settings keep it from, if there are any."""
    settings = trainer_versions.newer_settings(spec.adapter)
    older = [
        node.name
        for node in (hardware.nodes if settings else ())
        if to_scheduler.TRAINER in node.labels and to_scheduler.CURRENT_TRAINER not in node.labels
    ]
    if not older:
        return []
    names = ", ".join(older[:5]) + (f" and {len(older) - 5} more" if len(older) > 5 else "")
    return [
        f"The worker on {names} is too old for {', '.join(settings)}; an admin can upgrade gpufleet there."
    ]


def _default_name(spec: JobSpec) -> str:
    if spec.kind == "hold":
        return "held by hand"
    if spec.adapter:
        model = spec.adapter.base_model.rstrip("/").rpartition("/")[2][:150]
        return model if spec.sweep else f"{model}-r{spec.adapter.rank}"
    if spec.ddp and spec.ddp.entry:
        return spec.ddp.entry[:60]
    words = spec.command if isinstance(spec.command, list) else [spec.command or ""]
    return "".join(char for char in " ".join(" ".join(words).split()) if char.isprintable())[:60] or "job"
