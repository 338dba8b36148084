"""Commands for naming the data sets that lie on the nodes."""

import time
from typing import Annotated

import typer

from gpufleet.cli.local_programs import pairs
from gpufleet.cli.options import Json, connect, segment

app = typer.Typer(help="List the named data sets. Admins also set them here.")
# How long to wait for the hosts to say whether they have a new path.
_HOSTS_LOOK_S = 4


@app.callback(invoke_without_command=True)
def list_datasets(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Dataset, "/datasets"),
        as_json,
        lambda one: {
            "NAME": one.name,
            "VARIABLE": one.variable,
            "PATHS": _listed(one.paths),
            "MISSING ON": ", ".join(one.missing_on),
            "ABOUT": one.description,
        },
        "No data sets yet. An admin adds one: gpufleet datasets set imagenet NODE=/data/imagenet",
    )


@app.command("set")
def set_dataset(
    name: str,
    paths: Annotated[
        list[str], typer.Argument(metavar="[NODE=]PATH...", help="A bare path holds on all other nodes.")
    ],
    description: str = "",
) -> None:
    """Say where a data set lies. This replaces all of its paths."""
    from gpufleet.cli import output

    by_node = pairs("PATH", [f"*={path}" if path.startswith("/") else path for path in paths])
    client = connect()
    old = next((one for one in client.datasets() if one.name == name.lower()), None)
    new = client.set_dataset(name, by_node, description)
    print(f"Set. A job that names it, as with `--dataset {name}`, goes only to a node that has it.")
    if old and old.paths != new.paths:
        output.remark(f"Its paths were: {_listed(old.paths)}")
    deadline = time.monotonic() + _HOSTS_LOOK_S
    waits_for = (
        {node.name for node in client.nodes() if node.state != "offline"} if new.unchecked_on else set()
    )
    while waits_for.intersection(new.unchecked_on) and time.monotonic() < deadline:
        time.sleep(0.3)
        new = next((one for one in client.datasets() if one.name == new.name), new)
    if new.warning:
        output.remark(f"Warning: {new.warning}")


def _listed(paths: dict[str, str]) -> str:
    return " ".join(f"{node}={path}" for node, path in paths.items())


@app.command()
def delete(name: str) -> None:
    """Forget a data set. No file is touched."""
    connect().request("DELETE", f"/datasets/{segment(name)}")
    print(f"{name} is forgotten.")
