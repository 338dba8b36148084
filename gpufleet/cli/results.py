"""Commands for a job's logs, metrics, examples and files."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.options import Attempt, JobId, Json, connect
from gpufleet.errors import UserError

app = typer.Typer()
Checkpoint = Annotated[
    bool, typer.Option("--checkpoint", help="The checkpoint of a job that has not succeeded.")
]


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=0, help="Only the last lines, from 4 MiB at most.")
    ] = None,
    grep: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only the lines with this, in any case.")
    ] = None,
    setup: Annotated[bool, typer.Option("--setup", help="The log of building its environment.")] = False,
    attempt: Attempt = None,
    node: Annotated[str | None, typer.Option(help="For a job on several nodes.")] = None,
    rank: Annotated[
        int | None, typer.Option(min=0, help="One part of such a job, as `gpufleet status` numbers them.")
    ] = None,
) -> None:
    """Print a job's output."""
    from gpufleet.cli.following import Follower

    client, offset = connect(), 0
    if follow and (grep or setup):
        raise UserError(
            "--follow goes with neither --grep nor --setup. Pipe it through grep, or run it again."
        )
    if grep:
        for line in client.search_log(job_id, grep, attempt=attempt, node=node, setup=setup, rank=rank):
            print(line.text)
        return
    if tail is not None:
        params = {"offset": -4 * 1024**2, "attempt": attempt, "node": node, "rank": rank, "setup": setup}
        end = client.request("GET", f"/jobs/{job_id}/logs", params=params)
        pieces = end.content.removesuffix(b"\n").split(b"\n")
        skipped = sum(len(piece) + 1 for piece in pieces[: max(0, len(pieces) - tail)])
        offset = int(end.headers["X-Log-Offset"]) + min(skipped, len(end.content))
    if follow:
        Follower(client, job_id, sys.stdout.buffer, attempt, node, offset, rank).follow()
        return
    attempt = attempt or len(client.job(job_id).attempts) or None
    while data := client.log(job_id, offset, attempt=attempt, node=node, setup=setup, rank=rank):
        offset += sys.stdout.buffer.write(data)


@app.command()
def metrics(job_id: JobId, attempt: Attempt = None) -> None:
    """Print a job's metrics, as JSON lines."""
    for point in connect().metrics(job_id, attempt=attempt):
        print(json.dumps(point))


@app.command()
def examples(job_id: JobId, attempt: Attempt = None, as_json: Json = False) -> None:
    """Show a fine-tune's first rows as its model sees them, with what was cut or skipped."""
    from gpufleet.cli import output

    preview = connect().examples(job_id, attempt=attempt)
    output.print_json(preview) if as_json else print(preview.in_words())


@app.command()
def files(
    job_id: JobId, attempt: Attempt = None, checkpoint: Checkpoint = False, as_json: Json = False
) -> None:
    """List a job's artifacts, or its files so far if it is running."""
    from gpufleet.cli import output
    from gpufleet.downloading import NO_FILES, kept_on_nodes, live_files_of
    from gpufleet.units import show_bytes

    client = connect()
    if not (attempt or checkpoint) and (live := live_files_of(client, job_id)) is not None:
        return output.print_list(
            live,
            as_json,
            lambda file: {
                "PATH": file.path,
                "SIZE": show_bytes(file.size_bytes),
                "CHANGED": output.local_time(file.modified_at),
            },
            "It is running, and has written none yet.",
        )
    output.print_list(
        client.artifacts(job_id, attempt=attempt, checkpoint=checkpoint),
        as_json,
        lambda file: {
            "PATH": file.path + f" -> {file.link}" * bool(file.link),
            "SIZE": show_bytes(file.size_bytes),
        },
        f"It has none. {NO_FILES}",
    )
    job = client.job(job_id)
    for kept in kept_on_nodes(job, attempt):
        output.remark(f"Also {kept.in_words()}. `gpufleet download` fetches them.")
    if len(job.attempts) > 1 and not (attempt or checkpoint):
        output.remark(f"This is attempt {len(job.attempts)}. --attempt lists an earlier one's files.")
    return None


@app.command()
def download(
    job_id: JobId,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Only these files or folders.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "--output", "-o", help="[default: job-JOB]")] = None,
    attempt: Attempt = None,
    checkpoint: Checkpoint = False,
) -> None:
    """Download a job's artifacts, or a running job's files so far. An adapter job's are ready for PEFT."""
    from gpufleet.cli import output
    from gpufleet.downloading import live_files_of

    out = out or Path(f"job-{job_id}")
    client = connect()
    if not (attempt or checkpoint) and live_files_of(client, job_id) is not None:
        output.remark(f"Job {job_id} is running, so these are its files as they are now.")
        saved = client.download_live(job_id, out, paths or ())
    else:
        saved = client.download(job_id, out, paths or (), attempt=attempt, checkpoint=checkpoint)
    print(f"Saved {len(saved)} file{'s' if len(saved) > 1 else ''} in {out}")
