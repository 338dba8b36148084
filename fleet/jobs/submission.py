"""Checking a job, and storing it or showing what would happen to it."""

import hashlib
import json
import tarfile
import time
from dataclasses import replace

import scheduler
from fleet.accounts.models import User
from fleet.inventory.overview import NodeView, load_fleet
from fleet.jobs import lifecycle, sizing
from fleet.jobs.models import Job, Project, Upload
from fleet.jobs.planning import snapshots, terms
from fleet.locking import exclusive
from fleet.web.errors import Refusal
from fleet.web.files import blob_path
from gpufleet import schemas
from gpufleet.datasets import read_examples
from gpufleet.errors import InvalidInput
from gpufleet.fields import MAX_ID
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.states import JobState
from gpufleet.units import show_size


def submit(owner: User, spec: JobSpec, key: str = "") -> Job:
    """Once this returns, the job is on disk. The same `key` gives the same job again."""
    if earlier := _sent_before(owner, spec, key):
        return earlier
    _check_uploads(spec)
    job, notes = _draft(owner, spec, load_fleet())
    job.idempotency_key = key
    with exclusive():
        if earlier := _sent_before(owner, spec, key):
            return earlier
        job.project, _ = Project.objects.get_or_create(name=spec.project)
        lifecycle.enqueue(job, spec.after, notes)
    return job


def preview(owner: User, spec: JobSpec) -> schemas.Preview:
    """Stores nothing, and needs nothing to have been uploaded yet."""
    fleet, now_s = load_fleet(), time.time()
    job, notes = _draft(owner, spec, fleet)
    snapshot = snapshots.shared().take(fleet, now_s)
    work = terms.work_of(job)
    simulated = snapshots.runs_simulated(work.request, snapshots.real_card_types(snapshot.nodes))
    parents = list(
        Job.objects.filter(pk__in=spec.after).exclude(state=JobState.SUCCEEDED).values_list("pk", flat=True)
    )
    newcomer = replace(
        terms.job_of(job, work),
        id=MAX_ID,
        estimate=snapshots.shared().experience.remaining(work, now_s, simulated),
        held=snapshots.waits_for(parents),
        after=tuple(parents),
    )
    answer = scheduler.preview(snapshot, newcomer, now_s)
    if learned := sizing.learned_memory(job, work.request, snapshot.nodes):
        sizes = {"vram": learned.vram_mb, "ram": learned.ram_mb}
        enough = " and ".join(f"{name}: {show_size(mb)}" for name, mb in sizes.items() if mb)
        notes.append(f"Earlier runs suggest {enough} ({learned.basis}).")
    return schemas.Preview(
        placement=terms.placement_of(answer.explanation, terms.simulated_cards(snapshot.nodes)),
        eta=schemas.Eta.model_validate(answer.eta, from_attributes=True),
        notes=notes,
    )


def fingerprint(spec: JobSpec) -> str:
    return hashlib.sha256(json.dumps(spec.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()


def _sent_before(owner: User, spec: JobSpec, key: str) -> Job | None:
    job = owner.jobs.filter(idempotency_key=key).first() if key else None
    if job and fingerprint(job.parsed) != fingerprint(spec):
        raise Refusal(
            f"Idempotency-Key: was used for job {job.pk}, which differs from this one; send a new key"
        )
    return job


def _draft(owner: User, spec: JobSpec, fleet: list[NodeView]) -> tuple[Job, list[str]]:
    """An unsaved job, and notes for its owner."""
    if unknown := set(spec.after) - set(Job.objects.filter(pk__in=spec.after).values_list("pk", flat=True)):
        raise InvalidInput(("after", f"there is no job {min(unknown)}; `gpufleet jobs` lists them"))
    job = Job(owner=owner, name=spec.name or _default_name(spec), spec=spec.to_json(), priority=spec.priority)
    nodes = terms.nodes_of(fleet)
    enrolled = tuple(node for node, view in zip(nodes, fleet, strict=True) if view.node.credential_digest)
    request, notes = sizing.request_for(job, nodes, enrolled)
    if not spec.wait_for_hardware and (misfit := scheduler.check_fit(request, nodes)):
        chosen = f"{notes[0]} " if notes else ""
        advice = "To queue it all the same, set wait_for_hardware: true."
        raise InvalidInput((f"resources.{misfit.field}", f"{chosen}{misfit.message} {advice}"))
    job.request = terms.write_request(request)
    if spec.ignored_variables:
        notes.append(f"env: gpufleet sets {', '.join(spec.ignored_variables)} itself, so yours is ignored.")
    return job, notes


def _default_name(spec: JobSpec) -> str:
    if spec.adapter:
        return f"{spec.adapter.base_model.rstrip('/').rpartition('/')[2]}-r{spec.adapter.rank}"[:200]
    words = spec.command if isinstance(spec.command, list) else [spec.command or ""]
    return "".join(char for char in " ".join(" ".join(words).split()) if char.isprintable())[:60] or "job"


def _check_uploads(spec: JobSpec) -> None:
    if spec.code is not None:
        upload = _upload("code", spec.code)
        if not tarfile.is_tarfile(blob_path(upload.pk)):
            raise InvalidInput(("code", "that upload is not a tar archive; upload a .tar or .tar.gz"))
    if spec.adapter is None:
        return
    dataset = spec.adapter.dataset
    if upload_digest(dataset) is not None or not (dataset.startswith("/") or spec.code or spec.workdir):
        _check_dataset(_upload("adapter.dataset", dataset))


def _upload(field: str, reference: str) -> Upload:
    upload = Upload.objects.filter(pk=upload_digest(reference)).first()
    if upload is None:
        other = ", or an absolute path on the hosts" if field != "code" else ""
        advice = f"give the ref that POST /api/v1/uploads returns{other}; `gpufleet submit` uploads for you"
        raise InvalidInput((field, f"{reference!r:.80} is not an upload; {advice}"))
    return upload


def _check_dataset(upload: Upload) -> None:
    if upload.examples is None:
        try:
            upload.examples = sum(1 for _ in read_examples(blob_path(upload.pk)))
        except InvalidInput as error:
            raise InvalidInput(
                *(("adapter.dataset", f"{where} {what}".strip()) for where, what in error.problems)
            ) from None
        upload.save(update_fields=["examples"])
