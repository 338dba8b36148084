"""Commands for listing jobs, and showing one's status or why it waits."""

from datetime import UTC, datetime
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.options import JobId, Json, Limit, connect
from gpufleet.states import JobState

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer()
NOTICES_SHOWN = 5


@app.command()
def jobs(
    state: Annotated[list[JobState] | None, typer.Option(help="Repeatable.")] = None,
    owner: str | None = None,
    project: str | None = None,
    sweep: int | None = None,
    kind: str | None = None,
    search: Annotated[str | None, typer.Option("--search", "-s", help="Part of a name, or an id.")] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List jobs."""
    from gpufleet.cli import output

    listed = connect().jobs(
        state=state or (), owner=owner, project=project, sweep=sweep, kind=kind, search=search
    )
    found = list(islice(listed, limit))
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

    if job.hold:
        return describe.holding(job.hold, datetime.now(UTC))
    if job.state == JobState.QUEUED:
        return "paused" if job.paused else f"starts: {describe.starts(job.eta)}"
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
    from gpufleet import describe, describe_parallel, logtext, schemas
    from gpufleet.cli import output
    from gpufleet.units import show_size

    if job_id is None:
        return jobs([JobState.RUNNING, JobState.QUEUED], as_json=as_json)
    client = connect()
    job = client.job(job_id)
    if as_json:
        return output.print_json(job)
    rows: list[tuple[str, object]] = [
        ("Job", f"{job.id} {job.name}, of {job.owner} in {job.project}"),
        ("State", job.state),
        ("Reason", job.reason and f"{job.reason.label}. {job.detail}"),
        ("Waits", job.detail if job.detail and job.state == JobState.RUNNING else None),
        ("Exit code", job.exit_code),
        ("Placement", job.placement.summary),
        ("Device", describe.on_cpu(job.spec) if job.on_cpu else None),
        ("When", _when(job)),
        ("Basis", job.eta.basis),
        ("Memory", job.memory and job.memory.total_mb and job.memory.in_words()),
        ("Its base", (job.memory and job.memory.choice) or None),
        ("Code", describe.commit(job.spec.get("git")) or None),
        ("Variables", job.hold and describe.exports(job.hold)),
        ("Address", job.service.in_words() if job.service and not job.state.ended else None),
        ("Sweep", job.sweep_id),
        ("Adapter", job.adapter_id),
    ]
    for attempt in job.attempts:
        peaks = {"VRAM": attempt.peak_vram_mb, "RAM": attempt.peak_ram_mb}
        facts = [
            f"{attempt.reason.label if attempt.reason else attempt.state} on {describe.where(attempt)}",
            *(f"peak {name} {show_size(mb)}" for name, mb in peaks.items() if mb),
            *(kept.in_words() for kept in attempt.kept),
        ]
        rows.append((f"Attempt {attempt.number}", ", ".join(facts)))
        if len(set(attempt.nodes)) < len(attempt.nodes):
            rows.append(
                ("Its logs", ", ".join(f"--rank {at}: {node}" for at, node in enumerate(attempt.nodes)))
            )
    if parallel := job.attempts[-1].parallel if job.attempts else None:
        for rank in parallel.ranks:
            doing = f"{rank.samples_per_s:,.1f} samples a second, {rank.share:.0%} of the work"
            said = ", ".join(filter(None, [doing, describe_parallel.rank_state(rank)]))
            rows.append((f"Rank {rank.rank}", f"{rank.card} on {rank.node}: {said}"))
        if auto := parallel.auto:
            rows.append(("Auto", describe_parallel.auto_decision(auto)))
            rows.append(("Measured", describe_parallel.auto_figures(auto) or None))
            rows += [("Considered", describe_parallel.auto_forecast(option)) for option in auto.options]
        rows.append(("Gain", describe.gain(parallel) or None))
    rows += [(name, describe.number(value)) for name, value in job.metrics.items()]
    rows += [(name, "NaN") for name in job.non_finite]
    events = client.items(schemas.Event, f"/jobs/{job.id}/events", limit=1000) if job.spec else ()
    rows += [("Notice", event.text) for event in events if event.kind in ("notice", "warning")][
        -NOTICES_SHOWN:
    ]
    output.print_table(("", ""), (row for row in rows if row[1] is not None))
    if job.state == JobState.FAILED and job.spec:
        tail = client.log(job.id, -logtext.TAIL_BYTES, setup=job.started_at is None)
        if lines := logtext.last_lines(tail):
            print("", "Its last lines:", *lines, sep="\n")
    return None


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
