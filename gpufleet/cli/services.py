"""Commands for jobs that listen on a port: any service, JupyterLab and TensorBoard."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gpufleet.cli.job_options import NOT_FOR_SESSIONS, DryRun, as_command, with_job_options
from gpufleet.cli.options import JobId, JobIds, Json, connect
from gpufleet.cli.sessions import IdleLimit

app = typer.Typer()
Share = Annotated[bool, typer.Option("--share", help="Let the members of its project use it too.")]
UntilReady = Annotated[bool, typer.Option("--wait/--no-wait", help="Until it is ready.")]


def _start(
    job: dict[str, Any], share: bool, wait: bool, dry_run: bool, as_json: bool, **service: Any
) -> None:
    from gpufleet.cli.submit_output import send
    from gpufleet.spec import JobSpec

    spec = JobSpec.parse(job | {"service": service | {"share": "project" if share else None}})
    raise typer.Exit(send(spec, Path(), wait, dry_run, as_json))


@app.command(context_settings={"allow_interspersed_args": False})
@with_job_options(without=NOT_FOR_SESSIONS)
def service(
    job: dict[str, Any],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="It must listen on $PORT.")],
    ready_path: Annotated[str | None, typer.Option(help="It is ready once a GET of this succeeds.")] = None,
    ready_within: Annotated[
        str | None, typer.Option(help="It fails if not ready by then. [default: 10m]")
    ] = None,
    idle_limit: IdleLimit = None,
    share: Share = False,
    wait: UntilReady = True,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Run a web application, and print its address."""
    job |= {"kind": "service", "command": as_command(command), "idle_limit": idle_limit}
    _start(job, share, wait, dry_run, as_json, ready_path=ready_path, ready_within=ready_within)


@app.command()
@with_job_options(without=NOT_FOR_SESSIONS)
def notebook(
    job: dict[str, Any],
    idle_limit: IdleLimit = None,
    share: Share = False,
    wait: UntilReady = True,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Start JupyterLab on the fleet, and print its address. What it saves becomes the job's files."""
    _start(job | {"kind": "notebook", "idle_limit": idle_limit}, share, wait, dry_run, as_json)


@app.command()
def tensorboard(
    job_ids: JobIds,
    project: str | None = None,
    idle_limit: IdleLimit = None,
    share: Share = False,
    wait: UntilReady = True,
    as_json: Json = False,
) -> None:
    """Start TensorBoard on some jobs, running or ended, and print its address."""
    job = {
        "kind": "tensorboard",
        "tensorboard": {"jobs": job_ids},
        "project": project,
        "idle_limit": idle_limit,
    }
    _start(job, share, wait, False, as_json)


@app.command()
def share(
    job_id: JobId, off: Annotated[bool, typer.Option("--off", help="Make it private again.")] = False
) -> None:
    """Let the members of a service's project use its address."""
    job = connect().share(job_id, with_project=not off)
    print(f"Job {job.id} is open to {job.owner if off else f'the members of {job.project}'}, and the admins.")
    if not off:
        print(f"Only those who were added to {job.project} are members: `gpufleet projects` lists them.")
