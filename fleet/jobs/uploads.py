"""Checking the uploads that a job names."""

import lzma
import os
import tarfile
import zlib

from django.db.models import Q
from django.utils import timezone

from fleet import rows
from fleet.accounts.models import User
from fleet.jobs.models import Job, Upload
from fleet.web.files import blob_path
from gpufleet.adapter_spec import HUB_PREFIX, AdapterSpec, is_hub_name
from gpufleet.datasets import check_examples
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.units import MIB

# A request must not take minutes. The trainer checks the rest as it reads, and so does the CLI.
CHECKED_CHARS = 256 * MIB


def check(owner: User, spec: JobSpec) -> None:
    if spec.code is not None:
        _check_code(_upload(owner, "code", spec.code), spec.environment.recipe if spec.environment else None)
    if spec.adapter is None or spec.named_dataset:
        return
    dataset = spec.adapter.dataset
    on_the_hosts = dataset.startswith(("/", HUB_PREFIX)) or spec.code or spec.workdir
    if upload_digest(dataset) is not None or not on_the_hosts:
        _check_dataset(_upload(owner, "adapter.dataset", dataset), spec.adapter)


def renew(spec: JobSpec) -> None:
    """Call under the lock, as a job joins the queue. Retention may have taken what it names."""
    dataset = spec.adapter.dataset if spec.adapter else None
    for field, reference in (("code", spec.code), ("adapter.dataset", dataset)):
        digest = upload_digest(reference)
        if digest and not rows.update(Upload, {"pk": digest}, used_at=timezone.now()):
            raise InvalidInput(
                (field, "its upload was deleted after long disuse; submit it again from its files")
            )


def _check_code(upload: Upload, recipe: str | None) -> None:
    wanted = os.path.normpath(recipe) if recipe and not recipe.startswith("/") else None
    if (reading := ["code", wanted]) in upload.readable_as:
        return
    try:
        with tarfile.open(blob_path(upload.pk)) as tar:
            found = wanted is None or any(os.path.normpath(member.name) == wanted for member in tar)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError):
        raise InvalidInput(("code", "that upload is not a tar archive; upload a .tar or .tar.gz")) from None
    if not found:
        advice = "give its path within that folder, and see that no ignore file lists it"
        raise InvalidInput(("environment", f"the code has no {wanted}; {advice}"))
    upload.readable_as.append(reading)
    upload.save(update_fields=["readable_as"])


def _upload(owner: User, field: str, reference: str) -> Upload:
    usable = Upload.objects if owner.is_superuser else owner.uploads
    upload = usable.filter(pk=upload_digest(reference)).first()
    if upload is None:
        named = Q(spec__code=reference) | Q(spec__adapter__dataset=reference)
        if Job.objects.filter(named, project__in=list(owner.project_roles)).exists():
            upload = Upload.objects.filter(pk=upload_digest(reference)).first()
    if upload is None:
        other = ", or an absolute path on the hosts" if field != "code" else ""
        advice = f"give the ref that POST /api/v1/uploads returns{other}; `gpufleet submit` uploads for you"
        if other and is_hub_name(reference):
            advice = f"for a data set on the Hub, write {HUB_PREFIX}{reference}"
        raise InvalidInput((field, f"{reference!r:.80} is not an upload of yours, or has expired; {advice}"))
    return upload


def _check_dataset(upload: Upload, settings: AdapterSpec) -> None:
    reading = [settings.format, settings.columns]
    if reading in upload.readable_as:
        return
    try:
        check_examples(blob_path(upload.pk), settings.format, settings.columns, CHECKED_CHARS)
    except InvalidInput as error:
        said = (("adapter.dataset", f"{where} {what}".strip()) for where, what in error.problems)
        raise InvalidInput(*said) from None
    upload.readable_as.append(reading)
    upload.save(update_fields=["readable_as"])
