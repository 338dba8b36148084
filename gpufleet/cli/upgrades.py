"""The commands that upgrade nodes' workers."""

import time
from typing import Annotated

import typer

from gpufleet.cli.node_actions import Every, Labelled, Names, chosen_nodes, tell_outcomes
from gpufleet.cli.options import Json, connect

app = typer.Typer()
POLL_S = 1.0


@app.command()
def upgrade(
    names: Names = None,
    labels: Labelled = None,
    every: Every = False,
    reinstall: Annotated[
        bool, typer.Option("--reinstall", help="Also those that are up to date, as after a new driver.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow it. Exit 1 unless every worker ends up to date.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Upgrade workers to the server's version, one at a time. Running jobs go on."""
    from gpufleet.cli import output

    client = connect()
    nodes = client.upgrade_nodes(chosen_nodes(names, labels, every), reinstall)
    if not (wait and as_json):
        tell_outcomes(nodes, as_json)
    states = {node.name: node.upgrade.state for node in nodes if node.upgrade and node.upgrade.is_under_way}
    refused = any(node.name not in states and (reinstall or node.outdated) for node in nodes)
    if not wait:
        raise typer.Exit(int(refused))
    chosen = {node.name for node in nodes}
    while any(node.upgrade and node.upgrade.is_under_way for node in nodes):
        time.sleep(POLL_S)
        nodes = [node for node in client.nodes() if node.name in chosen]
        for node in nodes:
            if node.upgrade and states.get(node.name) not in (None, node.upgrade.state):
                states[node.name] = node.upgrade.state
                output.remark(f"{node.name}: upgrade {node.upgrade.state}. {node.upgrade.detail}".strip())
    if as_json:
        output.print_json(nodes)
    failed = any(node.outdated for node in nodes) or bool({*states.values()} - {"succeeded"})
    raise typer.Exit(int(refused or failed))


@app.command()
def cancel_upgrade(
    names: Names = None, labels: Labelled = None, every: Every = False, as_json: Json = False
) -> None:
    """Take nodes out of the line for an upgrade. One that is installing keeps its old worker."""
    tell_outcomes(connect().cancel_upgrades(chosen_nodes(names, labels, every)), as_json)
