"""Checking the uploads that a job names."""

import lzma
import os
import tarfile
import zlib

from django.db.models import TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet.accounts.models import User
from fleet.core import sql
from fleet.core.blobs import blob_path
from fleet.jobs.models import Job, Upload
from gpufleet.adapter_spec import HUB_PREFIX, is_hub_name
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec, upload_digest


def check_code(owner: User, spec: JobSpec) -> None:
    if spec.code is not None:
        _check_code(find(owner, "code", spec.code), spec.environment.recipe if spec.environment else None)


def renew(spec: JobSpec) -> None:
    """Mark a job's uploads as used, or refuse it if one has expired. Call under the lock as it is queued."""
    for digest, field in spec.uploads.items():
        if not sql.update(Upload, {"pk": digest}, used_at=timezone.now()):
            advice = "submit it again from its files"
            raise InvalidInput((field, f"its upload was deleted after long disuse; {advice}"))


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


def find(owner: User, field: str, reference: str) -> Upload:
    """Return the upload that `reference` names, or raise `InvalidInput` if the owner may use no such one."""
    usable = Upload.objects if owner.is_superuser and not owner.only_project else owner.uploads
    upload = Upload.objects.filter(pk=upload_digest(reference)).first()
    if not (upload and (usable.filter(pk=upload.pk).exists() or _is_used_in_projects_of(owner, upload.pk))):
        other = ", or an absolute path on the hosts" if field != "code" else ""
        advice = f"give the ref that POST /api/v1/uploads returns{other}; `gpufleet submit` uploads for you"
        if field.endswith("dataset") and is_hub_name(reference):
            advice = f"for a data set on the Hub, write {HUB_PREFIX}{reference}"
        raise InvalidInput((field, f"{reference!r:.80} is not an upload of yours, or has expired; {advice}"))
    return upload


def _is_used_in_projects_of(person: User, digest: str) -> bool:
    """Search the specs' text first, as a list of data sets has no lookup that every database knows."""
    jobs = Job.objects.filter(project__in=list(person.project_roles)).annotate(text=Cast("spec", TextField()))
    return any(digest in job.parsed.uploads for job in jobs.filter(text__contains=digest).iterator())
