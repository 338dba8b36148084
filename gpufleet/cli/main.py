"""The `gpufleet` command: gathers the subcommands, and prints errors without a traceback."""

import os
import sys
from typing import Annotated

import typer

import gpufleet
from gpufleet.cli import (
    account,
    adapters,
    datasets,
    doctor,
    holds,
    job_actions,
    jobs,
    local_programs,
    nodes,
    notify,
    projects,
    reports,
    results,
    secrets,
    server,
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
for part in (server, local_programs, account, submitting, jobs, results, job_actions, holds, reports, doctor):
    app.add_typer(part.app)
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
    except UserError as error:
        lines = "".join(char if char.isprintable() or char == "\n" else "?" for char in str(error))
        sys.exit(f"Error: {lines}" if "\n" not in lines else f"Error:\n{lines}")
    except BrokenPipeError:
        os._exit(141)
    except OSError as error:
        sys.exit(f"Error: {error}")
