"""Saving a job's artifacts in a local folder."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from gpufleet import schemas, transfer
from gpufleet.connection import ApiError
from gpufleet.errors import UserError
from gpufleet.files import MAX_STORED_PATH_CHARS, make_links, relative_parts
from gpufleet.states import NodeState
from gpufleet.uploading import Bar

if TYPE_CHECKING:
    from gpufleet.client import Client

POLL_S = 0.5
NO_FILES = "What it writes in its own folder or in $GPUFLEET_OUTPUT_DIR is sent when an attempt ends."
_AS_LISTED = "Give paths as `gpufleet files` lists them; those of its own folder start with workdir/."


def kept_on_nodes(job: schemas.Job, attempt: int | None) -> list[schemas.KeptFiles]:
    """List what an attempt, by default the latest, has left on its nodes."""
    number = attempt or len(job.attempts)
    return [kept for one in job.attempts if one.number == number for kept in one.kept]


def live_files_of(client: "Client", job_id: int) -> list[schemas.LiveFile] | None:
    """List the files of a job that is running. None if it is not, or if its worker is too old to tell."""
    try:
        return client.live_files(job_id)
    except ApiError as refusal:
        if refusal.status in (404, 409, 410, 422):
            return None
        raise


def download_live(
    client: "Client", job_id: int, out: Path, paths: Sequence[str], node: str | None
) -> list[Path]:
    """Save a running job's files. Each appears under its name only once all that it then held has come."""
    listed, saved = client.live_files(job_id, node=node), []
    for file in (
        one for one in listed if any(Path(one.path).is_relative_to(path) for path in paths or ["."])
    ):
        target = Path(out, *relative_parts(file.path, MAX_STORED_PATH_CHARS))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
            with Path(folder, "file").open("wb") as partial:
                partial.writelines(client.read_live_file(job_id, file.path, node=node))
            saved.append(Path(folder, "file").replace(target))
    if not saved:
        advice = f" {_AS_LISTED}" * bool(paths)
        raise UserError(f"Job {job_id} has written no {', '.join(paths) or 'files'} yet.{advice}")
    return saved


def download(
    client: "Client",
    job_id: int,
    out: Path,
    paths: Sequence[str],
    attempt: int | None,
    checkpoint: bool,
    bar: Bar,
) -> list[Path]:
    """Save the files. If some are on a node and can't be fetched, save the rest and raise `UserError`."""
    listed, problem = client.artifacts(job_id, attempt=attempt, checkpoint=checkpoint), ""
    has_all = paths and {file.path for file in listed}.issuperset(paths)
    if not has_all and kept_on_nodes(client.job(job_id), attempt):
        with bar("Fetching files from its nodes"):
            problem = _fetch_and_wait(client, job_id, attempt)
        listed = client.artifacts(job_id, attempt=attempt, checkpoint=checkpoint)
    files = [file for file in listed if any(Path(file.path).is_relative_to(path) for path in paths or ["."])]
    if not files:
        raise UserError(problem or _why_none(client.job(job_id), paths if listed else ()))
    which = urlencode({"checkpoint": str(checkpoint).lower(), **({"attempt": attempt} if attempt else {})})
    targets = {Path(out, *relative_parts(file.path, MAX_STORED_PATH_CHARS)): file for file in files}
    for target, file in targets.items():
        if not file.link:
            with bar(file.path) as on_progress:
                url = f"/jobs/{job_id}/artifacts/{quote(file.path)}?{which}"
                transfer.download(client.http, url, target, file.sha256, transfer.for_a_minute(), on_progress)
            if file.executable:
                target.chmod(target.stat().st_mode | 0o100)
    make_links({target: file.link for target, file in targets.items() if file.link}, out)
    if problem:
        saved = f"{len(targets):,} file{'s' * (len(targets) != 1)}"
        raise UserError(f"Saved {saved} in {out}, but not all. {problem}")
    return list(targets)


def _fetch_and_wait(client: "Client", job_id: int, attempt: int | None) -> str:
    """Bring an attempt's kept files to the server. Return what went wrong, or ""."""
    try:
        job = client.fetch(job_id, attempt=attempt)
    except ApiError as refusal:
        return str(refusal)
    while fetching := [kept for kept in kept_on_nodes(job, attempt) if kept.fetching]:
        if client.call(schemas.Node, "GET", f"/nodes/{fetching[0].node}").state == NodeState.OFFLINE:
            return f"{fetching[0].node} has gone offline. It sends the files once it is back."
        time.sleep(POLL_S)
        job = client.job(job_id)
    *_, last = client.items(schemas.Event, f"/jobs/{job_id}/events", limit=1000)
    return last.text if kept_on_nodes(job, attempt) or "could not" in last.text else ""


def _why_none(job: schemas.Job, paths: Sequence[str]) -> str:
    if paths:
        return f"Job {job.id} has no {', '.join(paths)}. {_AS_LISTED} Leave them out to get everything."
    earlier = " Name an earlier attempt for its files." * (len(job.attempts) > 1)
    return f"Job {job.id} has no files{'' if job.state.ended else ' yet'}. {NO_FILES}{earlier}"
