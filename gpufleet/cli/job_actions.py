"""Commands for cancelling, retrying, pausing and otherwise changing submitted jobs."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.local_programs import pairs
from gpufleet.cli.options import Attempt, JobId, JobIds, Json, Wait, connect, jobs_starting
from gpufleet.errors import UserError
from gpufleet.moments import read_moment
from gpufleet.states import JobState

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer()


def each(
    job_ids: list[int],
    act: Callable[[int], "schemas.Job"],
    words: Callable[["schemas.Job"], str],
    as_json: bool,
) -> None:
    """Apply `act` to each job and print the results. A refusal does not hold up the other jobs."""
    from gpufleet.cli import output
    from gpufleet.connection import ApiError

    done, refusals = [], []
    for job_id in job_ids:
        try:
            done.append(act(job_id))
        except ApiError as error:
            refusals.append(str(error))
    if as_json and done:
        output.print_json(done[0] if len(job_ids) == len(done) == 1 else done)
    for job in [] if as_json else done:
        print(f"Job {job.id} {words(job)}.")
    if refusals:
        raise UserError("\n".join(refusals))


@app.command()
def cancel(
    job_ids: Annotated[
        list[int] | None, typer.Argument(metavar="[JOB]...", autocompletion=jobs_starting)
    ] = None,
    state: Annotated[list[JobState] | None, typer.Option(help="In place of ids. Repeatable.")] = None,
    search: Annotated[str | None, typer.Option("--search", "-s", "--name", help="Part of a name.")] = None,
    project: str | None = None,
    sweep: int | None = None,
    owner: Annotated[str | None, typer.Option(help="Without it, only your own jobs match.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what matches; cancel nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Cancel jobs, by id or by a filter. A running one gets SIGTERM, then SIGKILL after its grace."""
    from gpufleet.cli import output

    is_filtered = any((state, search, project, sweep, owner))
    if is_filtered == bool(job_ids) or (dry_run and job_ids):
        raise UserError(
            "Name jobs, or else give a filter such as --state queued. --dry-run goes with a filter."
        )
    if job_ids:
        words = {JobState.RUNNING: "is stopping", JobState.CANCELLED: "is cancelled"}
        return each(
            job_ids, connect().cancel, lambda job: words.get(job.state, f"had already {job.state}"), as_json
        )
    done = connect().cancel_matching(
        state=state or (), owner=owner, project=project, sweep=sweep, search=search, dry_run=dry_run
    )
    did = f"{'Would cancel' if dry_run else 'Cancelled'} job {', '.join(map(str, done.job_ids))}."
    output.print_json(done) if as_json else print(
        did if done.job_ids else "No queued or running job matches."
    )
    if done.not_allowed:
        raise UserError(f"{done.not_allowed} more matched, but are not yours to cancel. Ask their owner.")
    return None


@app.command()
def edit(
    job_id: JobId,
    settings: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=VALUE...", help="Such as resources.vram=8GiB. An empty value removes one."
        ),
    ],
    as_json: Json = False,
) -> None:
    """Change a queued job in place, or a running job's time_limit."""
    changes = changes_in("KEY", settings)
    if start_at := changes.get("start_at"):
        changes["start_at"] = read_moment(str(start_at)).isoformat()
    each([job_id], lambda one: connect().edit(one, changes), lambda _: "is changed", as_json)


@app.command()
def wait(
    job_ids: JobIds,
    timeout: Annotated[str | None, typer.Option(help="Give up after this long, with status 124.")] = None,
    as_json: Json = False,
) -> None:
    """Wait until jobs have ended. Exit with 0 if all succeeded, or else as the first that did not."""
    from gpufleet.cli import following, output
    from gpufleet.units import parse_duration

    try:
        timeout_s = math.inf if timeout is None else parse_duration(timeout)
    except ValueError as error:
        raise UserError(f"--timeout: {error}") from None
    jobs = following.wait_for_all(connect(), job_ids, timeout_s)
    if as_json:
        output.print_json(jobs[0] if len(jobs) == 1 else jobs)
    for job in [] if as_json else jobs:
        cause = job.detail * (job.state == JobState.FAILED)
        print(output.plain(f"Job {job.id}: {job.state}. {cause}".strip()))
    statuses = (following.exit_status(job) for job in jobs)
    raise typer.Exit(next(filter(None, statuses), 0) if all(job.state.ended for job in jobs) else 124)


@app.command()
def retry(
    job_ids: JobIds,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start with nothing that it saved.")] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Leave this saved file or folder out. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Queue failed or cancelled jobs again. They go on from what they saved."""
    again = partial(connect().retry, fresh=fresh, without=without or [])
    each(job_ids, again, lambda _: "is queued again", as_json)


@app.command()
def fetch(job_ids: JobIds, attempt: Attempt = None, as_json: Json = False) -> None:
    """Have the files that jobs left on their nodes sent to the server, which keeps them."""
    each(job_ids, partial(connect().fetch, attempt=attempt), lambda _: "is having its files sent", as_json)


@app.command()
def delete_files(job_ids: JobIds, as_json: Json = False) -> None:
    """Delete ended jobs' artifacts and checkpoints from the server, for good."""
    each(job_ids, connect().delete_files, lambda _: "has no files on the server now", as_json)


@app.command()
def pause(job_ids: JobIds, as_json: Json = False) -> None:
    """Keep queued jobs from starting."""
    each(job_ids, connect().pause, lambda _: "is paused", as_json)


@app.command()
def resume(job_ids: JobIds, as_json: Json = False) -> None:
    """Let paused jobs start."""
    each(job_ids, connect().resume, lambda job: f"is {job.state}", as_json)


@app.command()
def priority(
    job_id: JobId,
    value: Annotated[int, typer.Argument(help="0 to 100; higher first.")],
    as_json: Json = False,
) -> None:
    """Change a job's priority."""
    each([job_id], lambda one: connect().set_priority(one, value), lambda _: f"has priority {value}", as_json)


@app.command()
def rerun(
    job_id: JobId,
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Such as resources.vram=16GiB or code=. An empty value removes one.",
        ),
    ] = None,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print its job file to edit; submit nothing.")
    ] = False,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Submit a job again as a new one, with the same frozen code unless you name other."""
    from gpufleet import jobfile
    from gpufleet.cli.submit_output import announce

    client = connect()
    changes = changes_in("KEY", settings)
    if not print_only:
        raise typer.Exit(announce(client, client.rerun(job_id, changes), wait, as_json))
    job = client.job(job_id)
    if not job.spec:
        raise UserError(f"Job {job_id} belongs to {job.owner}. Ask them, or to join project {job.project}.")
    print(jobfile.write_job(jobfile.with_changes(job.spec, changes)), end="")


def changes_in(metavar: str, words: list[str] | None) -> dict[str, Any]:
    """Read KEY=VALUE words. A value may be a list or a mapping, and an empty one removes its setting."""
    return {key: _value(key, text) for key, text in pairs(metavar, words or []).items()}


def _value(key: str, text: str) -> Any:
    from gpufleet.textfiles import load_document

    return load_document(text) if text.startswith(("[", "{")) and not key.startswith("env.") else text or None
