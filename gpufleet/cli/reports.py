"""Commands for the usage report and the audit log."""

from itertools import islice
from typing import Annotated, Any

import typer

from gpufleet.cli.options import Json, Limit, connect
from gpufleet.units import show_duration

app = typer.Typer()
Day = Annotated[
    str | None, typer.Option(metavar="YYYY-MM-DD", help="In UTC. By default, the last 30 days count.")
]


@app.command()
def usage(
    by: Annotated[str, typer.Option(help="user, project or day.")] = "user",
    since: Day = None,
    until: Day = None,
    user: str | None = None,
    project: str | None = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Show GPU-hours allocated and used, and waits."""
    from gpufleet.cli import output

    params: dict[str, Any] = {"by": by, "since": since, "until": until, "user": user, "project": project}
    if as_csv:
        return print(connect().request("GET", "/usage.csv", params=params).text, end="")
    report = connect().usage(**params)
    if as_json:
        return output.print_json(report)
    return output.print_list(
        report.rows,
        False,
        lambda row: {
            by.upper(): row.name + " (simulated)" * row.simulated,
            "GPU-HOURS": f"{row.allocated_gpu_hours:,.2f}",
            "USED": "unknown" if row.used_gpu_hours is None else f"{row.used_gpu_hours:,.2f}",
            "JOBS": row.jobs,
            "MEAN WAIT": (row.jobs and show_duration(row.mean_wait_s or 0)) or "",
            "LONGEST": (row.jobs and show_duration(row.longest_wait_s or 0)) or "",
        },
        f"No job ran from {report.since} to {report.until}.",
    )


@app.command()
def audit(
    user: str | None = None,
    search: Annotated[str | None, typer.Option("--search", "-s")] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """Show who did what. For admins."""
    from gpufleet import schemas
    from gpufleet.cli import output

    output.print_list(
        islice(connect().items(schemas.AuditEntry, "/audit", user=user, q=search), limit),
        as_json,
        lambda one: {
            "WHEN": output.local_time(one.at),
            "WHO": one.username,
            "FROM": one.address,
            "WHAT": one.text,
        },
        "No such entries.",
    )
