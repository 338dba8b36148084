"""Checking the data sets and the chat template that were uploaded for a fine-tune."""

import contextlib

from fleet.accounts.models import User
from fleet.core.blobs import blob_path
from fleet.jobs.models import Upload
from fleet.jobs.storage import uploads
from gpufleet import adapter_files
from gpufleet.adapter_spec import HUB_PREFIX, AdapterSpec
from gpufleet.datasets import formats, read_examples
from gpufleet.errors import InvalidInput, UserError
from gpufleet.spec import DATASET_PREFIX, JobSpec, upload_digest
from gpufleet.units import MIB

# A request must not take minutes. The trainer checks the rest as it reads, and so does the CLI.
CHECKED_CHARS = 256 * MIB
READINGS_KEPT = 100


def check(owner: User, spec: JobSpec) -> None:
    for setting, source in spec.adapter_files:
        if setting == "chat_template" and source.startswith(HUB_PREFIX):
            advice = "download it, and give that"
            raise InvalidInput(("adapter.chat_template", f"can't come from the Hub; {advice}"))
        on_the_hosts = source.startswith(("/", HUB_PREFIX, DATASET_PREFIX)) or spec.code or spec.workdir
        if spec.adapter and (upload_digest(source) is not None or not on_the_hosts):
            upload = uploads.find(owner, f"adapter.{setting}", source)
            _check_file(upload, spec.file_names.get(source, ""), setting, spec.adapter)


def _check_file(upload: Upload, name: str, setting: str, settings: AdapterSpec) -> None:
    if (reading := adapter_files.check_key(name, setting, settings)) in upload.readable_as:
        return
    try:
        adapter_files.check_file(blob_path(upload.pk), name, setting, settings, CHECKED_CHARS)
    except InvalidInput as error:
        places = ((", ".join(filter(None, [name, where])), what) for where, what in error.problems)
        said = (f"{place}: {what}" if place else what for place, what in places)
        raise InvalidInput(*((f"adapter.{setting}", text) for text in said)) from None
    upload.readable_as = [*upload.readable_as[-READINGS_KEPT:], reading]
    upload.save(update_fields=["readable_as"])


def format_by_name(settings: AdapterSpec, file_names: dict[str, str]) -> dict[str, str]:
    """Say in `format` what an upload's name says, for a trainer that is not told names.

    Rows that were saved as .txt are not prose, so that holds only if the first row reads the same both ways.
    """
    [source, *_] = settings.datasets
    name, digest = file_names.get(source, ""), upload_digest(source)
    if not digest or (suggested := formats.format_by_name(name)) == "auto":
        return {}
    with contextlib.suppress(UserError, OSError):
        as_checked, as_suggested = (
            next(read_examples(blob_path(digest), one, settings.columns, name=name))
            for one in ("auto", suggested)
        )
        if as_checked == as_suggested:
            return {"format": suggested}
    return {}
