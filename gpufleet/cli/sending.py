"""Sending a job with the files it names, and reporting back."""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from gpufleet import schemas
from gpufleet.adapter_spec import HUB_PREFIX, is_hub_name
from gpufleet.cli import following, output
from gpufleet.client import Client
from gpufleet.datasets import check_examples, formats
from gpufleet.errors import InvalidInput, UserError
from gpufleet.packing import pack_folder
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.states import JobState


def send(spec: JobSpec, base: Path, wait: bool, dry_run: bool, as_json: bool) -> int:
    """Paths in `spec` are relative to `base`. Returns the status to exit with."""
    client = Client()
    spec = with_uploads(spec, base, None if dry_run else client)
    if dry_run:
        preview = client.call(schemas.Preview, "POST", "/jobs/preview", json=spec.to_json())
        if as_json:
            output.print_json(preview)
        else:
            output.print_placement(preview.placement, preview.eta)
        for note in [*preview.notes, "This was a dry run: nothing was submitted."]:
            output.remark(note)
        return 0
    if spec.sweep:
        return _announce_sweep(client, client.submit_sweep(spec), wait, as_json)
    return announce(client, client.submit(spec), wait, as_json)


def announce(client: Client, job: schemas.Job, wait: bool, as_json: bool) -> int:
    submitted = f"Submitted job {job.id}: {client.connection.url}/jobs/{job.id}"
    output.remark(submitted) if wait or as_json else print(submitted)
    if wait:
        job = following.Follower(client, job.id, (sys.stderr if as_json else sys.stdout).buffer).follow()
        if job.adapter_id:
            output.remark(f"Adapter {job.adapter_id} is registered. `gpufleet download {job.id}` fetches it.")
    if as_json:
        output.print_json(job)
    return following.exit_status(job) if wait else 0


def _announce_sweep(client: Client, sweep: schemas.Sweep, wait: bool, as_json: bool) -> int:
    jobs = f"jobs {sweep.job_ids[0]} to {sweep.job_ids[-1]}"
    submitted = f"Submitted sweep {sweep.id}, {jobs}: {client.connection.url}/sweeps/{sweep.id}"
    output.remark(submitted) if wait or as_json else print(submitted)
    if wait:
        sweep = following.follow_sweep(client, sweep)
    if as_json:
        output.print_json(sweep)
    elif wait:
        output.print_leaderboard(sweep)
    return int(wait and set(sweep.counts) != {JobState.SUCCEEDED})


def with_uploads(spec: JobSpec, base: Path, client: Client | None) -> JobSpec:
    """Local files are checked either way, but sent only with a client. One upload serves a whole sweep."""
    job = spec.to_json()
    if spec.adapter:
        variants = spec.variants() if spec.sweep else [({}, spec)]
        found = {one.adapter.dataset: one for _, one in variants if one.adapter}
        resolved = {named: resolve_dataset(one, base, client) for named, one in found.items()}
        formats = {changes.get("format") for changes in resolved.values()}
        job["adapter"] |= {"format": formats.pop()} if len(formats) == 1 and None not in formats else {}
        _replace(job, "dataset", lambda named: resolved.get(named, {}).get("dataset", named))
        _replace(job, "base_model", lambda named: _model(named, base))
    if spec.code is not None and upload_digest(spec.code) is None:
        with tempfile.TemporaryFile() as archive:
            with output.transfer_bar("Packing the code"):
                pack_folder(base / Path(spec.code).expanduser(), archive)
            job["code"] = _upload(client, archive, "the code") or spec.code
    return JobSpec.parse(job)


def _replace(job: dict[str, Any], setting: str, change: Callable[[str], str]) -> None:
    """In the adapter's settings, and among the values of its sweep."""
    job["adapter"][setting] = change(job["adapter"][setting])
    sweep = job.get("sweep") or []
    for values in sweep if isinstance(sweep, list) else [sweep]:
        for key in values.keys() & {setting, f"adapter.{setting}"}:
            given = values[key]
            values[key] = (
                [change(str(one)) for one in given] if isinstance(given, list) else change(str(given))
            )


def _upload(client: Client | None, file: IO[bytes], what: str) -> str | None:
    if client is None:
        return None
    with output.transfer_bar(f"Uploading {what}") as on_progress:
        return client.upload(file, on_progress).ref


def _model(name: str, base: Path) -> str:
    """A model's folder is not uploaded: the hosts must have it at the same path."""
    folder = base / Path(name).expanduser()
    return str(folder.resolve()) if len(name) < 255 and (folder / "config.json").is_file() else name


def resolve_dataset(spec: JobSpec, base: Path, client: Client | None) -> dict[str, str]:
    """The adapter settings that stand for its data set on the fleet."""
    assert spec.adapter
    named, file_format = spec.adapter.dataset, spec.adapter.format
    path = base / Path(named).expanduser()
    if upload_digest(named) is not None or named.startswith(HUB_PREFIX):
        return {}
    if path.is_dir():
        return {"dataset": str(path.resolve())}
    if not path.exists():
        if named.startswith("/") or spec.workdir or spec.code:
            return {}
        if is_hub_name(named):
            return {"dataset": HUB_PREFIX + named}
        raise UserError(
            f"adapter.dataset: {path} is not a file; "
            "give one relative to the job file, an absolute path on the hosts, or a Hub data set's name"
        )
    file_format = formats.BY_SUFFIX.get(path.suffix.lower(), "auto") if file_format == "auto" else file_format
    try:
        with contextlib.suppress(formats.NeedsPyarrow), output.transfer_bar(f"Checking {path.name}"):
            check_examples(path, file_format, spec.adapter.columns)
    except InvalidInput as error:
        raise InvalidInput(*((f"{path} {where}".strip(), what) for where, what in error.problems)) from None
    with path.open("rb") as file:
        uploaded = {"dataset": _upload(client, file, path.name) or named}
    return uploaded | ({"format": file_format} if file_format != spec.adapter.format else {})
