"""Commands for inviting people and changing their accounts."""

from typing import Annotated, Any

import typer

from gpufleet.cli.options import Json, connect, segment
from gpufleet.states import Role

app = typer.Typer(help="For admins: list and add people, and change what they may do.")
MaxPriority = Annotated[
    int | None, typer.Option(help="The highest that they may give a job. At first it is 50.")
]


@app.callback(invoke_without_command=True)
def list_users(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Person, "/users"),
        as_json,
        lambda one: {
            "NAME": one.username,
            "ROLE": one.role if one.active else "switched off",
            "MAX PRIORITY": one.max_priority,
            "EMAIL": one.email,
            "LAST LOGIN": output.local_time(one.last_login),
        },
        "Nobody yet.",
    )


def _invite(path: str, body: dict[str, Any], as_json: bool) -> None:
    from gpufleet import schemas
    from gpufleet.cli import output

    invited = connect().call(schemas.Invitation, "POST", path, json=body)
    if as_json:
        output.print_json(invited)
    else:
        output.remark(f"Send {invited.username} this link. It logs them in once, within a day.")
        print(invited.url)


@app.command()
def add(
    name: str,
    role: Role = Role.MEMBER,
    email: str | None = None,
    max_priority: MaxPriority = None,
    as_json: Json = False,
) -> None:
    """Add a person, and print their login link."""
    _invite("/users", {"username": name, "role": role, "email": email, "max_priority": max_priority}, as_json)


@app.command()
def link(name: str, as_json: Json = False) -> None:
    """Print a new login link for someone who has lost their way in."""
    _invite(f"/users/{segment(name)}/login-links", {}, as_json)


@app.command("set")
def change(
    name: str,
    role: Role | None = None,
    email: str | None = None,
    max_priority: MaxPriority = None,
    active: Annotated[
        bool | None,
        typer.Option("--active/--inactive", help="Inactive shuts them out, and keeps their jobs."),
    ] = None,
) -> None:
    """Change a person."""
    body = {"role": role, "email": email, "max_priority": max_priority, "active": active}
    connect().request("PATCH", f"/users/{segment(name)}", json=body)
    print(f"{name} is changed.")
