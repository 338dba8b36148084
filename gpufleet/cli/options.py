"""Options, shell completions and input helpers that several commands share."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.errors import UserError
from gpufleet.url_paths import segment as segment

if TYPE_CHECKING:
    from gpufleet.client import Client


def jobs_starting(incomplete: str) -> list[tuple[str, str]]:
    """List jobs for the shell's completion, staying silent whatever goes wrong."""
    try:
        latest = connect().request("GET", "/jobs", params={"limit": 40}, timeout=2).json()["items"]
    except UserError:
        return []
    found = ((str(job["id"]), f"{job['state']}: " + re.sub(r"[^\w .=-]", "", job["name"])) for job in latest)
    return [pair for pair in found if pair[0].startswith(incomplete)]


def nodes_starting(incomplete: str) -> list[str]:
    try:
        return [node.name for node in connect().nodes() if node.name.startswith(incomplete)]
    except UserError:
        return []


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobId = Annotated[int, typer.Argument(metavar="JOB", help="The job's id.", autocompletion=jobs_starting)]
JobIds = Annotated[list[int], typer.Argument(metavar="JOB...", autocompletion=jobs_starting)]
Limit = Annotated[int, typer.Option(min=1, help="How many to show, newest first.")]
Wait = Annotated[bool, typer.Option("--wait", "-w", help="Follow the job, and exit with its status.")]
Attempt = Annotated[int | None, typer.Option(help="By default, the latest.")]


def connect() -> "Client":
    from gpufleet.cli.output import transfer_bar
    from gpufleet.client import Client

    client = Client()
    client._bar = transfer_bar
    return client


def given_limits(**options: str | None) -> dict[str, str | None]:
    """Keep the limits that were given, with the word none as None."""
    return {key: None if value.lower() == "none" else value for key, value in options.items() if value}


def confirm(question: str, yes: bool) -> None:
    """Ask before something that can't be undone, unless `yes`. With no terminal, `--yes` is required."""
    if not (yes or sys.stdin.isatty()):
        raise UserError("Nothing was changed. Add --yes to go ahead.")
    if not yes:
        typer.confirm(question, abort=True)


def ask_for(what: str) -> str:
    """Read a secret, typed unseen or piped in. As an argument it would stay in the shell's history."""
    if sys.stdin.isatty():
        return str(typer.prompt(what, hide_input=True))
    raw = sys.stdin.buffer.read(1024**2)
    from gpufleet.textfiles import decode

    return decode(raw).removesuffix("\n")
