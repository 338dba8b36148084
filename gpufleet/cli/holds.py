"""Holding cards to use by hand."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.job_actions import each
from gpufleet.cli.local_programs import pairs
from gpufleet.cli.options import JobId, JobIds, Json, connect
from gpufleet.errors import UserError
from gpufleet.states import JobState

if TYPE_CHECKING:
    from gpufleet import schemas
    from gpufleet.client import Client

app = typer.Typer()
Text = str | None


@app.command()
def reserve(
    gpus: Annotated[
        int | None, typer.Option(help="Whole cards, unless --vram is given. [default: 1]")
    ] = None,
    vram: Annotated[Text, typer.Option(metavar="SIZE", help="A share of each card.")] = None,
    duration: Annotated[Text, typer.Option("--for", "--time-limit", help="How long. [default: 4h]")] = None,
    gpu_types: Annotated[Text, typer.Option("--gpu-types", "--gpu-type", help="Such as h100,a100.")] = None,
    cpus: float | None = None,
    ram: Annotated[Text, typer.Option(metavar="SIZE")] = None,
    node: Text = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    name: Text = None,
    project: Text = None,
    priority: int | None = None,
    wait: Annotated[bool, typer.Option(help="Until the cards are yours.")] = True,
    as_json: Json = False,
) -> None:
    """Queue for cards to use in a shell or a notebook. Prints the host, and the variables to set there."""
    from gpufleet.cli.submit_output import send
    from gpufleet.spec import JobSpec

    resources = {"gpus": gpus, "vram": vram, "gpu_types": gpu_types, "cpus": cpus, "ram": ram, "node": node}
    job = {"kind": "hold", "name": name, "project": project, "priority": priority, "time_limit": duration}
    spec = JobSpec.parse(
        {**job, "resources": {**resources, "labels": pairs("--label", label) if label else None}}
    )
    raise typer.Exit(send(spec, Path(), wait, False, as_json))


def announce(client: "Client", job: "schemas.Job", wait: bool, as_json: bool) -> int:
    """Report a new hold. What goes to standard output can be given to a shell's `eval`."""
    from gpufleet import describe
    from gpufleet.cli import output

    output.remark(f"Hold {job.id} is queued: {client.connection.url}/jobs/{job.id}")
    job = _until_held(client, job.id) if wait else job
    if as_json:
        output.print_json(job)
    elif hold := job.hold:
        print(output.plain(f"# On {hold.node} ({hold.address}), until {output.local_time(hold.expires_at)}:"))
        print(output.plain(describe.exports(hold)))
        output.remark(
            f"`gpufleet release {job.id}` gives it back; `gpufleet extend {job.id} 2h` keeps it longer."
        )
    return 0


def _until_held(client: "Client", job_id: int) -> "schemas.Job":
    from rich.markup import escape

    from gpufleet import describe
    from gpufleet.cli import following, output

    def step() -> "schemas.Job | None":
        job = client.job(job_id)
        if job.state.ended:
            raise UserError(f"Hold {job_id} ended before it had its cards. {job.detail}")
        status.update(escape(output.plain(f"{job.placement.summary} Starts: {describe.starts(job.eta)}")))
        return job if job.hold else None

    with output.remarks.status("Waiting") as status:
        try:
            return following.poll(step)
        except KeyboardInterrupt:
            client.release(job_id)
            output.remark(f"Hold {job_id} is given up.")
            raise


@app.command()
def release(job_ids: JobIds, as_json: Json = False) -> None:
    """Give held cards back. Stop what you run on them first."""
    each(
        job_ids,
        connect().release,
        lambda job: "had failed" if job.state == JobState.FAILED else "is released",
        as_json,
    )


@app.command()
def extend(
    job_id: JobId, by: Annotated[str, typer.Argument(help="Such as 2h.")], as_json: Json = False
) -> None:
    """Keep held cards for longer."""
    each(
        [job_id],
        lambda one: connect().extend(one, by),
        lambda job: f"lasts {job.spec['time_limit']} in all",
        as_json,
    )
