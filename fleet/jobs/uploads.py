"""Checking the uploads that a job names."""

import tarfile

from fleet.accounts.models import User
from fleet.jobs.models import Upload
from fleet.web.files import blob_path
from gpufleet.adapter_spec import HUB_PREFIX, AdapterSpec, is_hub_name
from gpufleet.datasets import check_examples
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.units import MIB

# A request must not take minutes. The trainer checks the rest as it reads, and so does the CLI.
CHECKED_CHARS = 256 * MIB


def check(owner: User, spec: JobSpec) -> None:
    if spec.code is not None and not tarfile.is_tarfile(blob_path(_upload(owner, "code", spec.code).pk)):
        raise InvalidInput(("code", "that upload is not a tar archive; upload a .tar or .tar.gz"))
    if spec.adapter is None:
        return
    dataset = spec.adapter.dataset
    on_the_hosts = dataset.startswith(("/", HUB_PREFIX)) or spec.code or spec.workdir
    if upload_digest(dataset) is not None or not on_the_hosts:
        _check_dataset(_upload(owner, "adapter.dataset", dataset), spec.adapter)


def _upload(owner: User, field: str, reference: str) -> Upload:
    usable = Upload.objects if owner.is_superuser else owner.uploads
    upload = usable.filter(pk=upload_digest(reference)).first()
    if upload is None:
        other = ", or an absolute path on the hosts" if field != "code" else ""
        advice = f"give the ref that POST /api/v1/uploads returns{other}; `gpufleet submit` uploads for you"
        if other and is_hub_name(reference):
            advice = f"for a data set on the Hub, write {HUB_PREFIX}{reference}"
        raise InvalidInput((field, f"{reference!r:.80} is not an upload of yours; {advice}"))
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
