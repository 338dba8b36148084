"""Commands for the usage report, the price of energy and the audit log."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.options import Json, Limit, connect
from gpufleet.figures import figure
from gpufleet.units import show_duration

if TYPE_CHECKING:
    from gpufleet import schemas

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
    """Show GPU-hours allocated, used and held unused; energy and its cost; and waits."""
    from gpufleet.cli import output

    params: dict[str, Any] = {"by": by, "since": since, "until": until, "user": user, "project": project}
    if as_csv:
        return print(connect().request("GET", "/usage.csv", params=params).text, end="")
    report = connect().usage(**params)
    if as_json:
        return output.print_json(report)
    output.print_list(
        report.rows,
        False,
        lambda row: {
            by.upper(): row.name + " (simulated)" * row.simulated,
            "GPU-HOURS": f"{row.allocated_gpu_hours:,.2f}",
            "USED": figure(row.used_gpu_hours),
            "HELD UNUSED": figure(row.unused_gpu_hours),
            "KWH": figure(row.energy_kwh),
            **({f"COST ({output.plain(report.currency)})": figure(row.cost)} if report.currency else {}),
            "JOBS": row.jobs,
            "MEAN WAIT": (row.jobs and show_duration(row.mean_wait_s or 0)) or "",
            "LONGEST": (row.jobs and show_duration(row.longest_wait_s or 0)) or "",
        },
        f"No job ran from {report.since} to {report.until}.",
    )
    if report.total.energy_kwh is not None:
        print(f"\n{output.plain(_energy_summary(report))}")
    return None


def _energy_summary(report: "schemas.Usage") -> str:
    total, real = report.total, [row for row in report.unheld if not row.simulated]
    said = f"In all, the cards drew {figure(total.energy_kwh)} kWh"
    said += f", which cost {figure(total.cost)} {report.currency}." if report.currency else "."
    for use, words in (("idle", "Idle cards"), ("outside", "Work outside gpufleet")):
        if energy_kwh := sum(row.energy_kwh or 0 for row in real if row.use == use):
            said += f" {words}: {figure(energy_kwh)} kWh."
    if round(total.unmetered_gpu_hours, 2):
        said += f" {figure(total.unmetered_gpu_hours)} GPU-hours had no power reading, and are left out."
    return said


@app.command()
def energy_price(
    price: Annotated[str | None, typer.Argument(help="Of a kWh, such as 0.31; or none.")] = None,
    currency: Annotated[str, typer.Argument(help="Such as EUR. By default, it stays.")] = "",
    as_json: Json = False,
) -> None:
    """Show the price at which reports cost energy. An admin may set it."""
    from gpufleet.cli import output

    found = connect().energy_price() if price is None else connect().set_energy_price(price, currency)
    if as_json:
        output.print_json(found)
    elif found.price_per_kwh is None:
        print("No price is set. An admin sets one: gpufleet energy-price 0.31 EUR")
    else:
        print(output.plain(f"{found.price_per_kwh:g} {found.currency} per kWh"))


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
