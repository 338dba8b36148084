"""Commands for naming the data sets that lie on the nodes."""

from typing import Annotated

import typer

from gpufleet.cli.local_programs import pairs
from gpufleet.cli.options import Json, connect, segment

app = typer.Typer(help="List the named data sets. Admins also set them here.")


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
            "PATHS": " ".join(f"{node}={path}" for node, path in one.paths.items()),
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
    by_node = pairs("PATH", [f"*={path}" if path.startswith("/") else path for path in paths])
    body = {"paths": by_node, "description": description}
    connect().request("PUT", f"/datasets/{segment(name)}", json=body)
    print(f"Set. A job that names it, as with `--dataset {name}`, goes only to a node that has it.")


@app.command()
def delete(name: str) -> None:
    """Forget a data set. No file is touched."""
    connect().request("DELETE", f"/datasets/{segment(name)}")
    print(f"{name} is forgotten.")
