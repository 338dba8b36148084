"""The `gpufleet` command: gathers the subcommands, and prints errors without a traceback."""

import json
import os
import sys
from itertools import takewhile
from typing import Annotated

import typer

import gpufleet
from gpufleet.cli import (
    account,
    adapters,
    datasets,
    diagnostics,
    doctor,
    holds,
    job_actions,
    jobs,
    lending,
    local_programs,
    nodes,
    notify,
    projects,
    reports,
    results,
    sbatch,
    secrets,
    server,
    services,
    sessions,
    submitting,
    sweeps,
    tokens,
    users,
)
from gpufleet.errors import UserError

app = typer.Typer(
    help="One queue for a lab's mixed GPU machines. Start with `gpufleet up`, or `gpufleet login URL`.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for part in (
    server,
    local_programs,
    account,
    submitting,
    sbatch,
    sessions,
    services,
    jobs,
    results,
    job_actions,
    holds,
    reports,
    doctor,
):
    app.add_typer(part.app)
nodes.app.add_typer(lending.app)
nodes.app.add_typer(diagnostics.app)
for part in (sweeps, adapters, nodes, datasets, secrets, notify, tokens, projects, users):
    app.add_typer(part.app, name=part.__name__.rpartition(".")[2])


def _show_version(wanted: bool) -> None:
    if wanted:
        print(gpufleet.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="gpufleet")
    except BrokenPipeError:
        os._exit(141)
    except (UserError, OSError) as error:
        _print_as_json(error, str(error))
        lines = "".join(char if char.isprintable() or char == "\n" else "?" for char in str(error))
        sys.exit(f"Error: {lines}" if "\n" not in lines else f"Error:\n{lines}")
    except SystemExit as ending:
        # Typer exits while it handles a wrong option, which it has shown on standard error.
        if (misuse := ending.__context__) and hasattr(misuse, "format_message"):
            _print_as_json(misuse, misuse.format_message())
        raise


def _print_as_json(error: BaseException, detail: str) -> None:
    """Under --json, put an error on standard output as the REST API words it, unless a result is there."""
    if "--json" not in takewhile(lambda word: word != "--", sys.argv):
        return
    from gpufleet.cli.output import json_printed

    problems = [{"field": field, "message": message} for field, message in getattr(error, "problems", ())]
    if not json_printed.is_set():
        print(json.dumps({"detail": detail, "errors": getattr(error, "errors", problems)}, indent=2))
