from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gpufleet.client import Client

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobId = Annotated[int, typer.Argument(metavar="JOB", help="The job's id.")]
Attempt = Annotated[int | None, typer.Option(help="By default, the latest.")]


def connect() -> "Client":
    from gpufleet.client import Client

    return Client()
