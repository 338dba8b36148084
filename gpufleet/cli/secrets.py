"""Commands for the secrets that jobs get as variables."""

from typing import Annotated

import typer

from gpufleet.cli.options import Json, ask_for, connect, segment

app = typer.Typer(help="List, set and delete the secrets that jobs can name.")
Project = Annotated[str | None, typer.Option(help="The project's, in place of your own.")]


@app.callback(invoke_without_command=True)
def list_secrets(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Secret, "/secrets"),
        as_json,
        lambda one: {
            "NAME": one.name,
            "WHOSE": f"project {one.project}" if one.project else "yours",
            "SET": output.local_time(one.updated_at),
        },
        "No secrets yet. Try: gpufleet secrets set HF_TOKEN",
    )


@app.command("set")
def set_secret(name: str, project: Project = None) -> None:
    """Store a value, which is asked for or piped in. It can never be read back."""
    connect().set_secret(name, ask_for("Value"), project=project)
    print(f"Stored. A job gets it with `--secret {name}`, or `secrets: [{name}]`.")


@app.command()
def delete(name: str, project: Project = None) -> None:
    """Delete a secret. Jobs that name it and have not started yet will fail."""
    connect().request("DELETE", f"/secrets/{segment(name)}", params={"project": project})
    print(f"{name} is deleted.")
