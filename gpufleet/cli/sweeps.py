"""Commands for listing, showing, cancelling and retrying sweeps."""

from itertools import islice
from typing import Annotated

import typer

from gpufleet.cli.options import Json, Limit, connect

app = typer.Typer(help="List sweeps, show one's leaderboard, cancel one, or retry its failed jobs.")

SweepId = Annotated[int, typer.Argument(metavar="SWEEP")]


@app.callback(invoke_without_command=True)
def list_sweeps(context: typer.Context, limit: Limit = 20, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import describe, schemas
    from gpufleet.cli import output

    found = list(islice(connect().items(schemas.Sweep, "/sweeps", limit=min(limit, 100)), limit))
    if as_json:
        output.print_json(found)
    elif found:
        rows = (
            (
                one.id,
                one.name,
                one.owner,
                describe.counts(one),
                "" if one.ended else describe.finishes(one.eta),
            )
            for one in found
        )
        output.print_table(("ID", "NAME", "OWNER", "JOBS", "ENDS"), rows)
    else:
        output.remark("No sweeps yet. Submit a job file with a `sweep`, such as examples/sweep.yaml.")


@app.command()
def show(
    sweep_id: SweepId,
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="By default its goal, or else validation loss.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a sweep's jobs, best first."""
    from gpufleet.cli import output

    sweep = connect().sweep(sweep_id, sort=sort)
    (output.print_json if as_json else output.print_leaderboard)(sweep)


@app.command()
def cancel(
    sweep_id: SweepId,
    keep_best: Annotated[int, typer.Option(min=0, metavar="N", help="Let its N best jobs go on.")] = 0,
    sort: Annotated[str | None, typer.Option(metavar="METRIC", help="What says which are best.")] = None,
    as_json: Json = False,
) -> None:
    """Cancel a sweep's jobs that have not ended: all of them, or all but the best."""
    from gpufleet.cli import output

    sweep = connect().cancel_sweep(sweep_id, keep_best=keep_best, sort=sort)
    spared = f", but for its {keep_best} best by {output.plain(sweep.sorted_by)}" * bool(keep_best)
    output.print_json(sweep) if as_json else print(f"Sweep {sweep_id} is cancelled{spared}.")


@app.command()
def retry(sweep_id: SweepId) -> None:
    """Queue a sweep's failed jobs again."""
    from gpufleet import describe

    print(f"Sweep {sweep_id} has {describe.counts(connect().retry_sweep(sweep_id))}.")
