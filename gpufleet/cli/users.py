"""Commands for inviting people and changing their accounts."""

from typing import Annotated, Any

import typer

from gpufleet.cli.options import Json, connect, given_limits, segment
from gpufleet.states import Role

app = typer.Typer(help="For admins: list and add people, and change what they may do.")
MaxPriority = Annotated[
    int | None, typer.Option(help="The highest that they may give a job. At first it is 50.")
]
Most = Annotated[
    str | None, typer.Option(metavar="N", help="The most that they hold at once, in all projects; or none.")
]


@app.callback(invoke_without_command=True)
def list_users(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import describe, schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Person, "/users"),
        as_json,
        lambda one: {
            "NAME": one.username,
            "ROLE": one.role if one.active else "switched off",
            "MAX PRIORITY": one.max_priority,
            "IN USE": describe.in_use(one.limits, one.held),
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
    max_gpus: Most = None,
    max_jobs: Most = None,
    as_json: Json = False,
) -> None:
    """Add a person, and print their login link."""
    body = {"username": name, "role": role, "email": email, "max_priority": max_priority}
    _invite("/users", body | given_limits(max_gpus=max_gpus, max_jobs=max_jobs), as_json)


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
    max_gpus: Most = None,
    max_jobs: Most = None,
    active: Annotated[
        bool | None,
        typer.Option("--active/--inactive", help="Inactive shuts them out, and pauses their queued jobs."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Change a person. What you leave out stays as it is."""
    from gpufleet import describe
    from gpufleet.cli import output

    body = {"role": role, "email": email, "max_priority": max_priority, "active": active}
    changed = connect().set_user(name, **body, **given_limits(max_gpus=max_gpus, max_jobs=max_jobs))
    if as_json:
        output.print_json(changed)
    else:
        use = f"In use: {describe.in_use(changed.limits, changed.held)}." if changed.limits else ""
        print(*filter(None, [f"{name} is changed.", use, changed.notice]))
