"""Commands for API tokens."""

from typing import Annotated

import typer

from gpufleet.cli.options import Json, connect

app = typer.Typer(help="List, make and revoke your API tokens.")


@app.callback(invoke_without_command=True)
def list_tokens(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Token, "/tokens"),
        as_json,
        lambda one: {
            "ID": one.id,
            "NAME": one.name,
            "LIMITS": ", ".join(filter(None, ["read-only" * one.read_only, one.project])),
            "EXPIRES": output.local_time(one.expires_at),
            "LAST USED": output.local_time(one.last_used_at),
        },
        "You have none.",
    )


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="What it is for.")],
    expires_in: str = "90d",
    read_only: Annotated[bool, typer.Option("--read-only", help="It can look, and change nothing.")] = False,
    project: Annotated[str | None, typer.Option(help="It reaches this project's jobs, and no more.")] = None,
    as_json: Json = False,
) -> None:
    """Make a token. It is shown only now."""
    from gpufleet import schemas
    from gpufleet.cli import output

    body = {"name": name, "expires_in": expires_in, "read_only": read_only, "project": project}
    made = connect().call(schemas.NewToken, "POST", "/tokens", json=body)
    output.print_json(made) if as_json else print(made.token)


@app.command()
def revoke(token_id: Annotated[int, typer.Argument(metavar="ID")]) -> None:
    """Revoke a token, with immediate effect."""
    connect().request("DELETE", f"/tokens/{token_id}")
    print(f"Token {token_id} is revoked.")
