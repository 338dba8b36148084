"""Commands for choosing where notifications go."""

import sys
from typing import Annotated

import typer

from gpufleet.cli.options import Json, ask_for, connect, segment

app = typer.Typer(help="List the destinations for notifications, and choose yours. Admins allow them here.")


@app.callback(invoke_without_command=True)
def list_destinations(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Destination, "/destinations"),
        as_json,
        lambda one: {
            "NAME": one.name,
            "SERVICE": one.service,
            "GOES TO": "each person" if one.personal else "one place",
        },
        "None yet. An admin allows one: gpufleet notify allow NAME",
    )


@app.command()
def me(
    destinations: Annotated[
        list[str] | None, typer.Argument(metavar="[DESTINATION]...", help="Or none.")
    ] = None,
    on: Annotated[
        str | None,
        typer.Option(help="Of started,succeeded,failed,cancelled; or none. [default: succeeded,failed]"),
    ] = None,
    email: Annotated[str | None, typer.Option(help="Yours, for destinations that send mail.")] = None,
    as_json: Json = False,
) -> None:
    """Show or choose where you hear of your jobs."""
    from gpufleet import schemas
    from gpufleet.cli import output

    client = connect()
    if email is not None:
        client.request("PATCH", "/me", json={"email": email})
    wishes = client.call(schemas.Subscription, "GET", "/me/notifications")
    if destinations or on:
        chosen = [] if destinations == ["none"] else destinations or wishes.notify
        body = {"notify": chosen, "notify_on": [] if on == "none" else on or wishes.notify_on}
        wishes = client.call(schemas.Subscription, "PUT", "/me/notifications", json=body)
    if as_json:
        output.print_json(wishes)
    elif not wishes.notify_on:
        print("You have chosen no events, so you get no messages. Choose some with --on.")
    else:
        where = ", ".join(wishes.notify) or "no message"
        print(f"When a job of yours has {' or '.join(wishes.notify_on)}: {where}.")


@app.command()
def allow(name: str) -> None:
    """Allow a destination. Its Apprise URL is asked for, or piped in."""
    from gpufleet import schemas

    client = connect()
    old = next((one for one in client.items(schemas.Destination, "/destinations") if one.name == name), None)
    if old and sys.stdin.isatty():
        typer.confirm(f"There is already a destination {name} ({old.service}). Replace its URL?", abort=True)
    client.request("PUT", f"/destinations/{segment(name)}", json={"url": ask_for("Apprise URL")})
    print(f"Allowed{', in place of its earlier URL' if old else ''}. Try it: gpufleet notify test {name}")


@app.command()
def test(name: str) -> None:
    """Send a message now."""
    connect().request("POST", f"/destinations/{segment(name)}/test")
    print("Sent.")


@app.command()
def delete(name: str) -> None:
    """Remove a destination."""
    connect().request("DELETE", f"/destinations/{segment(name)}")
    print(f"{name} is removed.")
