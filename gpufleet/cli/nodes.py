"""Commands for listing, adding, importing and operating nodes."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from gpufleet.cli.options import Json, connect, nodes_starting, segment

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer(help="List nodes and their cards. Admins also manage them here.")
Name = Annotated[str, typer.Argument(metavar="NODE", autocompletion=nodes_starting)]
Why = Annotated[str, typer.Option("--reason", help="Shown to everyone whose job waits.")]
Card = Annotated[int | None, typer.Option("--gpu", help="Only the card with this index.")]


@app.callback(invoke_without_command=True)
def list_nodes(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet.cli import output

    nodes = connect().nodes()
    if as_json:
        output.print_json(nodes)
    elif nodes:
        header = ("NODE", "STATE", "CPUS", "RAM FREE", "CARD", "USED", "RESERVED", "TOTAL", "NOTE")
        output.print_table(header, (row for node in nodes for row in _rows(node)))
    else:
        output.remark("No nodes yet. `gpufleet nodes add` prints the command that adds one.")


def _rows(node: "schemas.Node") -> list[tuple[object, ...]]:
    from gpufleet.units import show_size

    cards: list[tuple[str, ...]] = [
        (
            f"{gpu.index} {gpu.type}{' (simulated)' if gpu.simulated else ''}",
            *map(show_size, (gpu.vram_used_mb, gpu.vram_reserved_mb, gpu.vram_total_mb)),
            gpu.reason,
        )
        for gpu in node.gpus
    ]
    first, *rest = cards or [("none", "", "", "", "")]
    host = (
        node.name,
        node.state,
        f"{node.cpus:g}" if node.cpus else "unknown",
        show_size(node.ram_available_mb),
    )
    note = "; ".join(filter(None, [node.reason, *node.differences, first[-1]]))
    return [(*host, *first[:-1], note), *(("", "", "", "", *card) for card in rest)]


@app.command()
def add(
    uses: Annotated[int, typer.Option(help="How many machines may join with it.")] = 1,
    expires_in: str = "24h",
    as_json: Json = False,
) -> None:
    """Print the command to paste on a new machine."""
    from gpufleet import schemas
    from gpufleet.cli import output
    from gpufleet.connection import is_loopback

    client = connect()
    token = client.call(
        schemas.JoinToken, "POST", "/join-tokens", json={"uses": uses, "expires_in": expires_in}
    )
    if as_json:
        output.print_json(token)
    else:
        url = client.connection.url
        url = token.url if token.url and is_loopback(urlsplit(url).hostname or "") else url
        print(shlex.join(["gpufleet", "worker", "--server", url, "--token", token.token]))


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
        *((name, "added") for name in result.created),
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


def _operate(name: str, operation: str, done: str, **body: Any) -> None:
    connect().request("POST", f"/nodes/{segment(name)}/{operation}", json=body)
    print(f"Card {body['gpu']} of {name} {done}." if body.get("gpu") is not None else f"{name} {done}.")


@app.command()
def cordon(name: Name, reason: Why, gpu: Card = None) -> None:
    """Stop placing jobs on a node or a card. Running ones carry on."""
    _operate(name, "cordon", "is cordoned", reason=reason, gpu=gpu)


@app.command()
def uncordon(name: Name, gpu: Card = None) -> None:
    """Put a node or a card back in service. This also ends a drain or a quarantine."""
    _operate(name, "uncordon", "is back in service", gpu=gpu)


@app.command()
def drain(
    name: Name, reason: Why, deadline: Annotated[str, typer.Option(help="From now, such as 2h.")]
) -> None:
    """Cordon a node, and stop the jobs that are still on it at the deadline."""
    _operate(name, "drain", "is draining", reason=reason, deadline=deadline)


@app.command()
def revoke(name: Name) -> None:
    """Shut a node's worker out until it enrols again."""
    _operate(name, "revoke", "is shut out")


@app.command()
def declare_dead(name: Name) -> None:
    """Give up on an offline node's jobs: those with retries move, the others fail."""
    _operate(name, "declare-dead", "is declared dead")


@app.command()
def retire(name: Name) -> None:
    """Take a node out of the inventory, keeping its history."""
    _operate(name, "retire", "is retired")
