"""Holding cards to use by hand, now or from a booked time."""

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
    start: Annotated[
        Text,
        typer.Option("--start", "--start-at", metavar="TIME", help="Book them: 'tomorrow 09:00', or +2h."),
    ] = None,
    gpu_types: Annotated[Text, typer.Option("--gpu-types", "--gpu-type", help="Such as h100,a100.")] = None,
    cpus: float | None = None,
    ram: Annotated[Text, typer.Option(metavar="SIZE")] = None,
    node: Text = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    name: Text = None,
    project: Text = None,
    priority: int | None = None,
    wait: Annotated[
        bool | None,
        typer.Option("--wait/--no-wait", help="Until the cards are yours. [default: unless booked]"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say where and when it would be.")] = False,
    as_json: Json = False,
) -> None:
    """Queue for cards to use in a shell or a notebook. Prints the host, and the variables to set there."""
    from gpufleet.cli.submit_output import send
    from gpufleet.moments import read_moment
    from gpufleet.spec import JobSpec

    resources = {"gpus": gpus, "vram": vram, "gpu_types": gpu_types, "cpus": cpus, "ram": ram, "node": node}
    job = {"kind": "hold", "name": name, "project": project, "priority": priority, "time_limit": duration}
    job["start_at"] = read_moment(start).isoformat() if start else None
    spec = JobSpec.parse(
        {**job, "resources": {**resources, "labels": pairs("--label", label) if label else None}}
    )
    raise typer.Exit(send(spec, Path(), not start if wait is None else wait, dry_run, as_json))


@app.command()
def bookings(as_json: Json = False) -> None:
    """List the bookings that are to come, or under way."""
    from gpufleet.cli import output

    def row(job: "schemas.Job") -> dict[str, object]:
        assert job.booking
        booking, state = job.booking, "paused" if job.paused else job.state
        times = {"from": output.local_time(booking.start_at), "to": output.local_time(booking.end_at)}
        place = {"node": booking.node or "", "cards": ",".join(map(str, booking.gpus))}
        return {"id": job.id, "owner": job.owner, **times, **place, "note": booking.warning or state}

    found = sorted(
        connect().bookings(), key=lambda job: job.booking.start_at if job.booking else job.submitted_at
    )
    output.print_list(
        found, as_json, row, "No bookings. `gpufleet reserve --start 'tomorrow 09:00'` makes one."
    )


def announce(client: "Client", job: "schemas.Job", wait: bool, as_json: bool) -> int:
    """Report a new hold. What goes to standard output can be given to a shell's `eval`."""
    from gpufleet import describe
    from gpufleet.cli import output

    link = f"{client.connection.url}/jobs/{job.id}"
    if booking := job.booking:
        start, end = output.local_time(booking.start_at), output.local_time(booking.end_at)
        output.remark(f"Hold {job.id} is booked on {booking.node}, from {start} to {end}: {link}")
        if booking.warning:
            output.remark(f"It may start late. {booking.warning}")
    else:
        output.remark(f"Hold {job.id} is queued: {link}")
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
            if client.job(job_id).booking:
                output.remark(f"Booking {job_id} stands. `gpufleet release {job_id}` gives it up.")
            else:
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
