"""Commands for logging in and out, opening the dashboard, and showing one's limits."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.options import Json, connect

app = typer.Typer()


@app.command()
def login(
    url: Annotated[str, typer.Argument(help="The server's address.")],
    token: Annotated[str | None, typer.Option(envvar="GPUFLEET_TOKEN", help="Asked for if left out.")] = None,
    ca_cert: Annotated[
        Path | None, typer.Option(help="The server's certificate, if it is self-signed.")
    ] = None,
) -> None:
    """Save a server's address and your token for the other commands."""
    from gpufleet import schemas
    from gpufleet.connection import Connection, clean_url, saved_path
    from gpufleet.session import Session

    url = clean_url(url)
    if token is None:
        question = f"Token (make one at {url}/account)"
        token = typer.prompt(question, hide_input=True) if sys.stdin.isatty() else sys.stdin.readline()
    connection = Connection(url, token.strip(), str(ca_cert.resolve()) if ca_cert else None)
    me = Session(connection).call(schemas.Identity, "GET", "/me")
    connection.save(saved_path("login"))
    print(f"Logged in to {url} as {me.username}.")


@app.command()
def logout() -> None:
    """Forget what `login` saved."""
    from gpufleet.connection import saved_path

    saved_path("login").unlink(missing_ok=True)
    print("Logged out. The token still works until you revoke it on your account page.")


@app.command("open")
def open_dashboard() -> None:
    """Print a one-time link that logs a browser in."""
    from gpufleet import schemas

    print(connect().call(schemas.LoginLink, "POST", "/login-links").url)


@app.command()
def limits(as_json: Json = False) -> None:
    """Show your use of your own limits, and of those of the projects that take your jobs."""
    from gpufleet import describe

    client = connect()
    me = client.me()
    projects = [
        one for one in client.projects() if me.admin or me.username in one.members or not one.members_only
    ]
    if as_json:
        own = me.model_dump(include={"held", "limits"})
        theirs = [one.model_dump(include={"name", "draws_on", "held", "limits"}) for one in projects]
        print(json.dumps(own | {"projects": theirs}, indent=2))
        return
    print(f"You, in all projects: {describe.in_use(me.limits, me.held)}{' (no limit)' * (not me.limits)}")
    for one in projects:
        shared = f" (the quota of {one.draws_on})" * (one.draws_on != one.name)
        remark = shared if one.limits else " (no limit)"
        print(f"Project {one.name}: {describe.in_use(one.limits, one.held)}{remark}")
