"""Sending a job with the files it names, and reporting back."""

import sys
import tempfile
from pathlib import Path
from typing import IO

from gpufleet import schemas
from gpufleet.cli import following, output
from gpufleet.client import Client
from gpufleet.datasets import read_examples
from gpufleet.errors import InvalidInput, UserError
from gpufleet.packing import pack_folder
from gpufleet.spec import JobSpec, upload_digest


def send(spec: JobSpec, base: Path, wait: bool, dry_run: bool, as_json: bool) -> int:
    """Paths in `spec` are relative to `base`. Returns the status to exit with."""
    client = Client()
    spec = _with_uploads(spec, base, None if dry_run else client)
    if dry_run:
        preview = client.call(schemas.Preview, "POST", "/jobs/preview", json=spec.to_json())
        if as_json:
            output.print_json(preview)
        else:
            output.print_placement(preview.placement, preview.eta)
        for note in [*preview.notes, "This was a dry run: nothing was submitted."]:
            output.remark(note)
        return 0
    job = client.submit(spec)
    submitted = f"Submitted job {job.id}: {client.connection.url}/jobs/{job.id}"
    output.remark(submitted) if wait or as_json else print(submitted)
    if wait:
        job = following.Follower(client, job.id, (sys.stderr if as_json else sys.stdout).buffer).follow()
        if job.adapter_id:
            output.remark(f"Adapter {job.adapter_id} is registered. `gpufleet download {job.id}` fetches it.")
    if as_json:
        output.print_json(job)
    return following.exit_status(job) if wait else 0


def _with_uploads(spec: JobSpec, base: Path, client: Client | None) -> JobSpec:
    """Local files are checked either way, but sent only with a client."""
    job = spec.to_json()
    if spec.adapter:
        job["adapter"]["base_model"] = _model(spec.adapter.base_model, base)
        if dataset := _local_dataset(spec, base):
            with dataset.open("rb") as file:
                job["adapter"]["dataset"] = _upload(client, file, dataset.name) or spec.adapter.dataset
    if spec.code is not None and upload_digest(spec.code) is None:
        with tempfile.TemporaryFile() as archive:
            with output.transfer_bar("Packing the code"):
                pack_folder(base / Path(spec.code).expanduser(), archive)
            job["code"] = _upload(client, archive, "the code") or spec.code
    return JobSpec.parse(job)


def _upload(client: Client | None, file: IO[bytes], what: str) -> str | None:
    if client is None:
        return None
    with output.transfer_bar(f"Uploading {what}") as on_progress:
        return client.upload(file, on_progress).ref


def _model(name: str, base: Path) -> str:
    """A model's folder is not uploaded: the hosts must have it at the same path."""
    folder = base / Path(name).expanduser()
    return str(folder.resolve()) if len(name) < 255 and (folder / "config.json").is_file() else name


def _local_dataset(spec: JobSpec, base: Path) -> Path | None:
    assert spec.adapter
    named = spec.adapter.dataset
    path = base / Path(named).expanduser()
    if upload_digest(named) is not None or (
        not path.exists() and (named.startswith("/") or spec.workdir or spec.code)
    ):
        return None
    if not path.is_file():
        raise UserError(
            f"adapter.dataset: {path} is not a file; "
            "give one relative to the job file, or an absolute path on the hosts"
        )
    try:
        for _ in read_examples(path):
            pass
    except InvalidInput as error:
        raise InvalidInput(*((f"{path} {where}".strip(), what) for where, what in error.problems)) from None
    return path
