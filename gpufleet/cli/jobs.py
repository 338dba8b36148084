import sys
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.options import Attempt, JobId, Json, Limit, connect
from gpufleet.errors import UserError
from gpufleet.states import JobState

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer()


@app.command()
def jobs(
    state: Annotated[list[JobState] | None, typer.Option(help="Repeatable.")] = None,
    owner: str | None = None,
    project: str | None = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List jobs."""
    from gpufleet import schemas
    from gpufleet.cli import output

    filters = {"state": [one.value for one in state or []], "owner": owner, "project": project}
    found = list(islice(connect().items(schemas.Job, "/jobs", limit=min(limit, 500), **filters), limit))
    if as_json:
        output.print_json(found)
    elif found:
        rows = ((job.id, job.name, job.owner, job.state, _where(job), _when(job)) for job in found)
        output.print_table(("ID", "NAME", "OWNER", "STATE", "WHERE", "WHEN"), rows)
    else:
        output.remark("No jobs. Try: gpufleet run --wait -- hostname")


def _where(job: "schemas.Job") -> str:
    from gpufleet import describe

    return describe.where(job.attempts[-1]) if job.attempts and job.state != JobState.QUEUED else ""


def _when(job: "schemas.Job") -> str:
    from gpufleet import describe

    if job.state == JobState.QUEUED:
        return f"starts: {describe.starts(job.eta)}"
    if job.state == JobState.RUNNING:
        done = f"{job.progress.step / job.progress.total_steps:.0%} done, " if job.progress else ""
        return f"{done}ends: {describe.finishes(job.eta)}"
    return f"ran for {describe.ran_for(job, datetime.now(UTC))}" if job.started_at else "never started"


@app.command()
def status(
    job_id: Annotated[
        int | None, typer.Argument(metavar="[JOB]", help="Without one: all running and queued jobs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a job's state, place, ETA and attempts."""
    from gpufleet import describe
    from gpufleet.cli import output
    from gpufleet.units import show_size

    if job_id is None:
        return jobs([JobState.RUNNING, JobState.QUEUED], as_json=as_json)
    job = connect().job(job_id)
    if as_json:
        return output.print_json(job)
    rows: list[tuple[str, object]] = [
        ("Job", f"{job.id} {job.name}, of {job.owner} in {job.project}"),
        ("State", job.state),
        ("Reason", job.reason and f"{job.reason.label}. {job.detail}"),
        ("Exit code", job.exit_code),
        ("Placement", job.placement.summary),
        ("When", _when(job)),
        ("Basis", job.eta.basis),
        ("Memory", job.memory and job.memory.total_mb and job.memory.in_words()),
        ("Sweep", job.sweep_id),
        ("Adapter", job.adapter_id),
    ]
    for attempt in job.attempts:
        peaks = {"VRAM": attempt.peak_vram_mb, "RAM": attempt.peak_ram_mb}
        facts = [
            f"{attempt.reason.label if attempt.reason else attempt.state} on {describe.where(attempt)}",
            *(f"peak {name} {show_size(mb)}" for name, mb in peaks.items() if mb),
        ]
        rows.append((f"Attempt {attempt.number}", ", ".join(facts)))
    if parallel := job.attempts[-1].parallel if job.attempts else None:
        for rank in parallel.ranks:
            doing = f"{rank.samples_per_s:,.1f} samples a second, {rank.share:.0%} of the work"
            rows.append(
                (f"Rank {rank.rank}", f"{rank.card} on {rank.node}: {doing}{'' if rank.alive else ', lost'}")
            )
        rows.append(("Gain", describe.gain(parallel) or None))
    return output.print_table(("", ""), (row for row in rows if row[1] is not None))


@app.command()
def why(job_id: JobId, as_json: Json = False) -> None:
    """Say why a job waits, or why it went where it did."""
    from gpufleet.cli import output

    job = connect().job(job_id)
    if as_json:
        return output.print_json(job.placement)
    if job.detail:
        print(output.plain(f"{job.state.capitalize()}: {job.detail}"))
    return output.print_placement(job.placement, job.eta if job.state == JobState.QUEUED else None)


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    attempt: Attempt = None,
    node: Annotated[str | None, typer.Option(help="For a job on several nodes.")] = None,
) -> None:
    """Print a job's output."""
    client = connect()
    if follow:
        from gpufleet.cli.following import Follower

        Follower(client, job_id, sys.stdout.buffer, attempt, node).follow()
        return
    offset, attempt = 0, attempt or len(client.job(job_id).attempts) or None
    while data := client.log(job_id, offset, attempt, node):
        offset += sys.stdout.buffer.write(data)


@app.command()
def cancel(job_ids: Annotated[list[int], typer.Argument(metavar="JOB...")], as_json: Json = False) -> None:
    """Cancel jobs. A running one gets SIGTERM, then SIGKILL after its grace."""
    from gpufleet import schemas
    from gpufleet.cli import output
    from gpufleet.connection import ApiError

    client, done, refusals = connect(), [], []
    for job_id in job_ids:
        try:
            done.append(client.call(schemas.Job, "POST", f"/jobs/{job_id}/cancel"))
        except ApiError as error:
            refusals.append(str(error))
    if as_json:
        output.print_json(done[0] if len(job_ids) == len(done) == 1 else done)
    for job in [] if as_json else done:
        words = {JobState.RUNNING: "is stopping", JobState.CANCELLED: "is cancelled"}
        print(f"Job {job.id} {words.get(job.state, f'had already {job.state}')}.")
    if refusals:
        raise UserError("\n".join(refusals))


@app.command()
def download(
    job_id: JobId,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Only these files or folders.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "--output", "-o", help="[default: job-JOB]")] = None,
    attempt: Attempt = None,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="The checkpoint of a job that did not succeed.")
    ] = False,
) -> None:
    """Download a job's artifacts. An adapter job's are the adapter, ready for PEFT."""
    from urllib.parse import quote, urlencode

    from gpufleet import schemas, transfer
    from gpufleet.cli import output
    from gpufleet.files import relative_parts

    client, out = connect(), out or Path(f"job-{job_id}")
    which = {"checkpoint": str(checkpoint).lower(), **({"attempt": attempt} if attempt else {})}
    files = list(client.items(schemas.Artifact, f"/jobs/{job_id}/artifacts", limit=1000, **which))
    if not files:
        when = "" if client.job(job_id).state.ended else " yet"
        raise UserError(
            f"Job {job_id} has no files{when}. Those in $GPUFLEET_OUTPUT_DIR are sent when it ends."
        )
    if paths:
        files = [file for file in files if any(Path(file.path).is_relative_to(path) for path in paths)]
        if not files:
            raise UserError(f"Job {job_id} has no {', '.join(paths)}. Leave the paths out to get everything.")
    for file in files:
        with output.transfer_bar(file.path) as on_progress:
            url = f"/jobs/{job_id}/artifacts/{quote(file.path)}?{urlencode(which)}"
            target = out.joinpath(*relative_parts(file.path))
            transfer.download(client.http, url, target, file.sha256, transfer.for_a_minute(), on_progress)
    print(f"Saved {len(files)} file{'s' if len(files) > 1 else ''} in {out}")
