"""The commands, under `gpufleet nodes`, with which an owner takes a workstation back and lends it again."""

from typing import Annotated

import typer

from gpufleet.cli.options import Json, connect

app = typer.Typer()


@app.command()
def reclaim(
    name: str,
    duration: Annotated[str, typer.Option("--for", help="How long others keep off.")] = "8h",
    as_json: Json = False,
) -> None:
    """Take your workstation back. Others' jobs get their grace to save, and are requeued."""
    from gpufleet.cli import output

    node = connect().reclaim(name, duration)
    if as_json:
        output.print_json(node)
    elif node.reclaimed_until:
        until = output.local_time(node.reclaimed_until)
        print(f"Others' jobs leave {node.name}, and keep off until {until}. `gpufleet nodes lend` ends that.")


@app.command()
def lend(name: str, as_json: Json = False) -> None:
    """Let others use your workstation again, in its hours."""
    from gpufleet.cli import output

    node = connect().lend(name)
    if as_json:
        output.print_json(node)
    else:
        print(output.plain(f"{node.name} is lent again{f', in the hours {node.hours}' * bool(node.hours)}."))
