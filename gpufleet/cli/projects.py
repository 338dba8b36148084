"""Commands for projects, their quotas and their members."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.options import Json, confirm, connect, given_limits
from gpufleet.states import Role

if TYPE_CHECKING:
    from gpufleet.schemas.lab import Merge

app = typer.Typer(help="List projects, and manage their members and quotas.")
Most = Annotated[str | None, typer.Option(metavar="N", help="The most that its jobs hold at once, or none.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")]


@app.callback(invoke_without_command=True)
def list_projects(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import describe, schemas
    from gpufleet.cli import output

    output.print_list(
        connect().items(schemas.Project, "/projects"),
        as_json,
        lambda one: {
            "NAME": one.name,
            "TAKES JOBS OF": "members" if one.members_only else "everyone",
            "QUOTA": describe.quota(one),
            "IN USE": describe.in_use(one.limits, one.held),
            "MEMBERS": ", ".join(f"{name} ({role})" for name, role in one.members.items()),
        },
        "No projects yet. An admin makes one: gpufleet projects set NAME",
    )


@app.command("set")
def set_project(
    name: str,
    gpus: Most = None,
    cpus: Most = None,
    ram: Annotated[str | None, typer.Option(metavar="SIZE")] = None,
    jobs: Most = None,
    members_only: Annotated[
        bool | None, typer.Option("--members-only/--open", help="Who may submit to it.")
    ] = None,
    own_quota: Annotated[
        bool | None,
        typer.Option("--own-quota/--share-default", help="Whose quota it uses. A limit gives it its own."),
    ] = None,
) -> None:
    """Make a project, or change one. What you leave out stays as it is."""
    from gpufleet import describe

    limits = given_limits(gpus=gpus, cpus=cpus, ram=ram, jobs=jobs)
    new = connect().set_project(name, members_only=members_only, own_quota=own_quota, **limits)
    whose = "its members" if new.members_only else "everyone"
    print(f"{name} takes jobs of {whose}. Quota: {describe.quota(new)}. {new.notice}".strip())


@app.command()
def add(
    project: str, people: Annotated[list[str], typer.Argument(metavar="PERSON...")], role: Role = Role.MEMBER
) -> None:
    """Put people in a project, or change their role in it. All of them can read its jobs."""
    for person in people:
        notice = connect().set_member(project, person, role).notice
        print(f"{person} is {role} of {project}. {notice}".strip())


@app.command()
def remove(project: str, person: str) -> None:
    """Take a person out of a project, and pause their queued jobs in it."""
    notice = connect().remove_member(project, person).notice
    print(f"{person} is out of {project}. {notice}".strip())


@app.command()
def merge(project: str, into: str, yes: Yes = False, dry_run: DryRun = False) -> None:
    """Move a project's jobs, usage, secrets, members and tokens into another, and delete it."""
    _after_asking(partial(connect().merge_project, project, into), f"Merge {project}?", yes, dry_run)


@app.command()
def delete(project: str, yes: Yes = False, dry_run: DryRun = False) -> None:
    """Delete a project. Its jobs and usage go to default."""
    _after_asking(partial(connect().delete_project, project), f"Delete {project}?", yes, dry_run)


def _after_asking(act: Callable[..., "Merge"], question: str, yes: bool, dry_run: bool) -> None:
    print(act(dry_run=True).notice)
    if not dry_run:
        confirm(question, yes)
        print(act(expose=True).notice)


@app.command()
def naming(allow: Annotated[bool | None, typer.Option("--on/--off")] = None) -> None:
    """Show or set whether a job may make a project by naming it."""
    client = connect()
    policy = client.project_policy() if allow is None else client.set_project_policy(create_by_naming=allow)
    if policy.create_by_naming:
        print("A job may name a new project, which then shares the quota of default.")
    else:
        print("A job may name only a project that exists.")
