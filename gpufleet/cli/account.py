"""Commands for logging in and out, and for opening the dashboard."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.options import connect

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
