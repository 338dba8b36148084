"""Commands for projects, their quotas and their members."""

from typing import Annotated

import typer

from gpufleet.cli.options import Json, connect, segment
from gpufleet.states import Role
from gpufleet.units import exact_size

app = typer.Typer(help="List projects, and manage their members and quotas.")
Most = Annotated[str | None, typer.Option(metavar="N", help="The most that its jobs hold at once, or none.")]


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
) -> None:
    """Make a project, or change one. What you leave out stays as it is."""
    from gpufleet import describe, schemas

    client = connect()
    old = next((one for one in client.items(schemas.Project, "/projects") if one.name == name), None)
    quota: dict[str, object] = {}
    if old:
        old_ram = old.max_ram_mb and exact_size(old.max_ram_mb)
        quota = {"gpus": old.max_gpus, "cpus": old.max_cpus, "ram": old_ram, "jobs": old.max_jobs}
    given = {"gpus": gpus, "cpus": cpus, "ram": ram, "jobs": jobs}
    quota |= {key: None if value == "none" else value for key, value in given.items() if value}
    body = {"quota": quota, "members_only": members_only}
    new = client.call(schemas.Project, "PUT", f"/projects/{segment(name)}", json=body)
    whose = "its members" if new.members_only else "everyone"
    print(f"{name} takes jobs of {whose}. Quota: {describe.quota(new)}.")


@app.command()
def add(
    project: str, people: Annotated[list[str], typer.Argument(metavar="PERSON...")], role: Role = Role.MEMBER
) -> None:
    """Put people in a project, or change their role in it. All of them can read its jobs."""
    for person in people:
        connect().request(
            "PUT", f"/projects/{segment(project)}/members/{segment(person)}", json={"role": role}
        )
        print(f"{person} is {role} of {project}.")


@app.command()
def remove(project: str, person: str) -> None:
    """Take a person out of a project."""
    connect().request("DELETE", f"/projects/{segment(project)}/members/{segment(person)}")
    print(f"{person} is out of {project}.")
