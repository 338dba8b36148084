from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gpufleet.client import Client

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobId = Annotated[int, typer.Argument(metavar="JOB", help="The job's id.")]
Limit = Annotated[int, typer.Option(min=1, help="How many to show, newest first.")]
Wait = Annotated[bool, typer.Option("--wait", "-w", help="Follow the job, and exit with its status.")]
Attempt = Annotated[int | None, typer.Option(help="By default, the latest.")]


def connect() -> "Client":
    from gpufleet.client import Client

    return Client()
