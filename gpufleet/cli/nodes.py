"""Commands for listing, adding and importing nodes."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from gpufleet.cli import node_actions, upgrades
from gpufleet.cli.options import Json, connect
from gpufleet.errors import UserError

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer(help="List nodes and their cards. Admins also manage them here.")


@app.callback(invoke_without_command=True)
def list_nodes(
    context: typer.Context,
    labels: node_actions.Labelled = None,
    settings: Annotated[bool, typer.Option("--settings", help="Show what is set on each node.")] = False,
    as_json: Json = False,
) -> None:
    if context.invoked_subcommand:
        if labels:
            raise UserError(
                f"Put --with-label after the command: gpufleet nodes {context.invoked_subcommand} ..."
            )
        return
    from gpufleet.cli import output

    nodes = connect().nodes(node_actions.labels_in(labels, "--with-label"))
    if as_json:
        output.print_json(nodes)
    elif not nodes and labels:
        output.remark("No node has those labels. `gpufleet nodes --settings` shows each node's.")
    elif not nodes:
        output.remark("No nodes yet. `gpufleet nodes add` prints the command that adds one.")
    elif settings:
        output.print_list(nodes, False, _settings, "")
    else:
        header = ("NODE", "STATE", "VERSION", "CPUS", "RAM FREE", "CARD", "USED", "RESERVED", "TOTAL", "NOTE")
        output.print_table(header, (row for node in nodes for row in _rows(node)))
        for node in nodes:
            if node.gpus and node.training_remedy:
                output.remark(f"For {node.name} to train: {node.training_remedy}")


def _settings(node: "schemas.Node") -> dict[str, object]:
    from gpufleet.inventory.schema import labels_text

    takes = "everyone" if node.open_to is None else ", ".join(["admins", *node.open_to])
    takes = takes if node.version or node.trust_everyone else "unknown"
    return {
        "NODE": node.name,
        "HOST": node.host,
        "LABELS": labels_text(node.labels),
        "SLOTS": node.slots or "unlimited",
        "TAKES JOBS OF": takes + " (trusted)" * node.trust_everyone,
        "OWNER": node.owner,
        "HOURS": node.hours and f"{node.hours} ({node.zone})",
        "NOTES": node.notes[:60] + "..." * (len(node.notes) > 60),
    }


def _rows(node: "schemas.Node") -> list[tuple[object, ...]]:
    from gpufleet.units import show_size

    cards: list[tuple[str, ...]] = [
        (
            f"{gpu.index} {gpu.type}{' (simulated)' if gpu.simulated else ''}",
            *map(show_size, (gpu.vram_used_mb, gpu.vram_reserved_mb, gpu.vram_total_mb)),
            gpu.reason
            or f"can't train: {gpu.training_problem}" * (gpu.training_problem != node.training_problem),
        )
        for gpu in node.gpus
    ]
    first, *rest = cards or [("none", "", "", "", "")]
    host = (
        node.name,
        node.state,
        (node.version or "unknown") + " (behind)" * node.outdated,
        f"{node.cpus:g}" if node.cpus else "unknown",
        show_size(node.ram_available_mb),
    )
    owned = node.owner and f"{node.owner}'s workstation"
    lent = node.hours and f"lent {node.hours} ({node.zone})"
    back = node.reclaimed_until and f"taken back until {node.reclaimed_until.astimezone():%Y-%m-%d %H:%M}"
    untrained = node.training_problem and f"can't train: {node.training_problem}"
    is_news = node.upgrade and (node.upgrade.is_under_way or node.upgrade.state == "failed")
    upgrade = f"upgrade {node.upgrade.state}" if node.upgrade and is_news else ""
    note = "; ".join(
        filter(None, [node.reason, untrained, upgrade, owned, back or lent, *node.differences, first[-1]])
    )
    return [(*host, *first[:-1], note), *((*[""] * len(host), *card) for card in rest)]


@app.command()
def add(
    uses: Annotated[int, typer.Option(help="How many machines may join with it.")] = 1,
    expires_in: str = "24h",
    installed: Annotated[
        bool, typer.Option("--installed", help="For a machine that has gpufleet already.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the command to paste on a new machine. It installs the worker, enrols it and starts it."""
    from gpufleet.cli import output
    from gpufleet.connection import is_loopback
    from gpufleet.install_command import install_command

    client = connect()
    token = client.join_token(uses, expires_in)
    if as_json:
        output.print_json(token)
    else:
        url = client.connection.url
        url = token.url if token.url and is_loopback(urlsplit(url).hostname or "") else url
        enrols = shlex.join(["gpufleet", "worker", "--server", url, "--token", token.token])
        print(enrols if installed else install_command(url, token.token, token.script_sha256))


@app.command("import")
def import_file(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="YAML, JSON or CSV.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    as_json: Json = False,
) -> None:
    """Add and update nodes from a file, all or nothing."""
    from gpufleet import schemas
    from gpufleet.cli import output

    with file.open("rb") as source:
        body = source.read(4 * 1024**2 + 1)
    result = connect().call(
        schemas.ImportResult, "POST", "/nodes/import", content=body, params={"dry_run": dry_run}
    )
    if as_json:
        return output.print_json(result)
    rows = [
        *((name, f"added: {'; '.join(result.values.get(name, ()))}") for name in result.created),
        *((name, "; ".join(changes)) for name, changes in result.updated.items()),
        *((name, "unchanged") for name in result.unchanged),
    ]
    for note in result.notes + (["This is a dry run: nothing is changed."] if dry_run else []):
        output.remark(note)
    return output.print_table(("NODE", "CHANGE"), rows)


@app.command()
def export(file_format: Annotated[str, typer.Option("--format", help="yaml, json or csv.")] = "yaml") -> None:
    """Print the inventory as a file that `import` reads."""
    print(connect().request("GET", "/nodes/export", params={"format": file_format}).text, end="")


@app.command()
def attention(as_json: Json = False) -> None:
    """Show what needs attention, with the remedies."""
    from gpufleet.cli import output

    output.print_list(
        connect().alerts(),
        as_json,
        lambda one: {
            "": "problem" if one.serious else "note",
            "ABOUT": one.subject,
            "WHAT": one.what,
            "REMEDY": one.remedy,
        },
        "Nothing needs attention.",
    )


app.add_typer(node_actions.app)
app.add_typer(upgrades.app)
