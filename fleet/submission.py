"""Checking a job, and storing it or showing what would happen to it."""

import contextlib
import hashlib
import json
from typing import TypeVar

import scheduler
from fleet import lifecycle
from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.cluster import intervals, to_scheduler, unplaceable
from fleet.cluster.node_cache import load_fleet
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import datasets
from fleet.jobs import project_names
from fleet.jobs.kind import kind_named
from fleet.jobs.models import Job, Project, Sweep
from fleet.jobs.storage import uploads
from fleet.lifecycle import permissions
from fleet.notifications import outbox
from fleet.planning import dry_run, resource_requests
from fleet.planning.resource_requests import Hardware
from fleet.vault import job_secrets
from gpufleet import schemas, sweeps
from gpufleet.errors import InvalidInput
from gpufleet.resources_spec import Resources
from gpufleet.spec import JobSpec
from gpufleet.states import JobState
from scheduler.explain.format import count

Sent = TypeVar("Sent", Job, Sweep)
Draft = tuple[Job, list[str]]
"""An unsaved job, and notes for its owner."""


class _FitsNowhere(InvalidInput):
    def __init__(self, request: scheduler.Request, misfit: scheduler.Misfit, notes: list[str]) -> None:
        said = [misfit.message, *notes, "To queue it all the same, set wait_for_hardware: true."]
        super().__init__((f"resources.{misfit.field}".rstrip("."), " ".join(said)))
        self.request, self.misfit = request, misfit


def submit(owner: User, spec: JobSpec, key: str = "", by: User | None = None) -> Job:
    """Check a job and store it durably. The same `key` gives the same job again."""
    if spec.sweep:
        raise InvalidInput(("sweep", "makes several jobs; send it to POST /api/v1/sweeps"))
    spec = _in_tokens_project(owner, spec)
    if earlier := _sent_before(Job, owner, spec, key):
        return earlier
    on_project = _check_names(owner, spec)
    [(job, notes)] = _drafts_to_store(owner, [spec])
    job.idempotency_key = key
    with exclusive():
        if earlier := _sent_before(Job, owner, spec, key):
            return earlier
        _store([(job, on_project + notes)], project_names.get_or_create(owner, spec.project))
        audit.record(by or owner, f"Submitted job {job.pk}" + (f" for {owner}" if by and by != owner else ""))
    if spec.after:  # A parent may have failed already.
        job.refresh_from_db()
    return job


def submit_sweep(owner: User, spec: JobSpec, key: str = "") -> Sweep:
    """Check a sweep, and store all of its jobs or none."""
    if not spec.sweep:
        raise InvalidInput(("sweep", "is required; give values to try, such as {lr: [1e-4, 3e-4]}"))
    spec = _in_tokens_project(owner, spec)
    if earlier := _sent_before(Sweep, owner, spec, key):
        return earlier
    on_project, variants = _check_names(owner, spec), list(spec.variants())
    drafts = _drafts_to_store(owner, [variant for _, variant in variants])
    drafts[0][1][:0] = on_project
    name = spec.name or kind_named(spec.kind).default_name(spec)
    for (point, variant), (job, _) in zip(variants, drafts, strict=True):
        job.name, job.params = variant.name or f"{name} {sweeps.label(point)}"[:200], point
        job.is_named &= not any(key.startswith("env.") for key in point)
    with exclusive():
        if earlier := _sent_before(Sweep, owner, spec, key):
            return earlier
        sweep = owner.sweeps.create(
            name=name,
            project=project_names.get_or_create(owner, spec.project),
            max_parallel=spec.max_parallel,
            spec=spec.to_json(),
            idempotency_key=key,
        )
        _store(drafts, sweep.project, sweep)
        audit.record(owner, f"Submitted sweep {sweep.pk}, of {count(len(drafts), 'job')}")
    return sweep


def _check_names(owner: User, spec: JobSpec) -> list[str]:
    """Check the project, secrets and destinations that a job names. Return notes, if the project is new."""
    project = permissions.check_project(owner, spec.project)
    job_secrets.values_for(owner, spec)
    outbox.check_known(spec.notify)
    return [] if project else project_names.notes_on_new(spec.project)


def _store(drafts: list[Draft], project: Project, sweep: Sweep | None = None) -> None:
    for job, _ in drafts:
        job.project = project
        uploads.renew(job.parsed)
        job.handler.before_saving(job)
    lifecycle.enqueue(drafts, sweep)


def preview(owner: User, spec: JobSpec, with_uploads: bool = False) -> schemas.Preview:
    """Say where and when a job would start, or refuse it as `submit` would. No job is stored.

    Unless `with_uploads`, its code and data may still be paths on the caller's machine.
    """
    on_project = _check_names(owner, spec := _in_tokens_project(owner, spec))
    variants = [variant for _, variant in spec.variants()] if spec.sweep else [spec]
    [(job, notes), *_] = _drafts(owner, variants, with_uploads)
    notes += on_project
    if spec.sweep:
        notes.append(f"This is the first of the sweep's {count(len(variants), 'job')}.")
    if lost := lost_parent(spec):
        summary = f"It would be cancelled at once, as {lost}."
        return schemas.Preview(
            placement=schemas.Placement(summary=summary),
            eta=schemas.Eta(basis="it would not run"),
            notes=notes,
        )
    answer, own = dry_run.of(job), job.handler.preview_fields(job)
    return answer.model_copy(update=own | {"notes": [*notes, *own.get("notes", ()), *answer.notes]})


def lost_parent(spec: JobSpec) -> str:
    """Name a job in `after` that can no longer succeed, with the remedy. Empty if there is none."""
    lost = Job.objects.filter(pk__in=spec.after, state__in=(JobState.FAILED, JobState.CANCELLED))
    if not (parent := lost.order_by("pk").only("state").first()):
        return ""
    fate = "has failed" if parent.state == JobState.FAILED else "was cancelled"
    return f"job {parent.pk} {fate}; retry that job first, or name it in after_any"


def checked_draft(owner: User, spec: JobSpec) -> Draft:
    """Check and size a job as `submit` does, and save only its project."""
    on_project = _check_names(owner, spec)
    [(job, notes)] = _drafts(owner, [spec], with_uploads=True)
    job.project = project_names.get_or_create(owner, spec.project)
    return job, on_project + notes


def _in_tokens_project(owner: User, spec: JobSpec) -> JobSpec:
    """Give a job that names no project the one that the caller's token is limited to."""
    is_implied = owner.only_project and "project" not in spec.model_fields_set
    return spec.model_copy(update={"project": owner.only_project}) if is_implied else spec


def fingerprint(spec: JobSpec) -> str:
    return hashlib.sha256(json.dumps(spec.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()


def _sent_before(model: type[Sent], owner: User, spec: JobSpec, key: str) -> Sent | None:
    """Return the job or sweep that has this idempotency key, or raise `Refusal` if its spec differs."""
    if not key:
        return None
    # Saying that the key is not empty lets the database use the index of keys.
    earlier = model.objects.exclude(idempotency_key="").filter(owner=owner, idempotency_key=key).first()
    if earlier and fingerprint(JobSpec.parse(earlier.spec)) != fingerprint(spec):
        what = f"{earlier._meta.verbose_name} {earlier.pk}"
        raise Refusal(f"Idempotency-Key: was used for {what}, which differs from this one; send a new key")
    return earlier


def _drafts_to_store(owner: User, specs: list[JobSpec]) -> list[Draft]:
    """Check and size jobs that are really being submitted. The admins hear of one that fits no node."""
    try:
        return _drafts(owner, specs, with_uploads=True)
    except _FitsNowhere as refusal:
        unplaceable.note_refusal(owner, refusal.request, refusal.misfit)
        raise


def _drafts(owner: User, specs: list[JobSpec], with_uploads: bool = False) -> list[Draft]:
    """Check and size jobs without saving them. Only the whole fleet, as it is now, can refuse one."""
    for field in ("after", "after_any"):
        parents = {pk for spec in specs for pk in getattr(spec, field)}
        within = {"project__name": owner.only_project} if owner.only_project and parents else {}
        if unknown := parents - set(
            Job.objects.filter(pk__in=parents, **within).values_list("pk", flat=True) if parents else ()
        ):
            raise InvalidInput((field, f"there is no job {min(unknown)}; `gpufleet jobs` lists them"))
    jobs = [_checked(owner, spec, with_uploads) for spec in specs]
    asked = [spec.resources or Resources() for spec in specs]
    needs_all = jobs[0].handler.sizes_itself or any(
        one.node or one.exclude or one.vram == "auto" for one in asked
    )
    if intervals.enrolled_nodes() > resource_requests.SAMPLED and not needs_all:
        with contextlib.suppress(InvalidInput):
            return [(job, _size(job, Hardware.sample())) for job in jobs]
    hardware = Hardware.of(load_fleet())
    return [(job, _size(job, hardware)) for job in jobs]


def _checked(owner: User, spec: JobSpec, with_uploads: bool) -> Job:
    handler = kind_named(spec.kind)
    job = Job(owner=owner, kind=spec.kind, spec=spec.to_json(), name=spec.name or handler.default_name(spec))
    job.parsed, job.is_named = spec, bool(spec.name) or handler.name_is_public
    if with_uploads:
        uploads.check_code(owner, spec)
        handler.check_uploads(job)
    handler.check(job)
    datasets.check_known(spec.all_datasets)
    job.priority = permissions.priority_of(owner, spec)
    return job


def _size(job: Job, hardware: Hardware) -> list[str]:
    """Set the job's request, and return notes for its owner."""
    spec, sized = job.parsed, job.handler.size(job, resource_requests.as_asked(job, hardware.nodes))
    if not spec.wait_for_hardware and (misfit := hardware.misfit(sized.request)):
        raise _FitsNowhere(sized.request, misfit, sized.notes)
    job.request = to_scheduler.write_request(sized.request)
    if unknown := sized.request.exclude and set(sized.request.exclude) - {one.name for one in hardware.nodes}:
        sized.notes.append(f"resources.exclude: there is no node {', '.join(sorted(unknown)[:10])} today.")
    if ignored := ", ".join(spec.ignored_variables):
        sized.notes.append(f"env: gpufleet sets {ignored} itself, so yours is ignored.")
    return sized.notes
