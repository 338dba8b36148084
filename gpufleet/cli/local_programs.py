"""The commands that become another program: the worker, the simulator and the trainer."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from gpufleet.errors import UserError

app = typer.Typer()
Text = str | None
_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def become(module: str, needs: str, extra: str, options: dict[str, Any] | None, *arguments: str) -> NoReturn:
    """Replace this process with one of our programs, if the library that it `needs` is installed."""
    if importlib.util.find_spec(needs) is None:
        raise UserError(
            f'This needs the {extra} extra. In a clone of gpufleet, run: pip install ".[{extra}]"'
        )
    if options is not None:
        os.environ["GPUFLEET_OPTIONS"] = json.dumps(options, default=str)
    # -P keeps a worker.py or scheduler.py in the current folder from standing in for ours.
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])


@app.command()
def worker(
    home: Annotated[
        Path | None, typer.Option(help="Where its state lives. [default: ~/.local/share/gpufleet/worker]")
    ] = None,
    server: Annotated[Text, typer.Option(metavar="URL", help="Needed the first time.")] = None,
    token: Annotated[Text, typer.Option(metavar="JOIN_TOKEN", help="Needed the first time.")] = None,
    ca_cert: Annotated[
        Path | None, typer.Option(help="The server's certificate, if it is self-signed.")
    ] = None,
    name: Annotated[Text, typer.Option(help="The node's name. [default: the host name]")] = None,
    address: Annotated[Text, typer.Option(metavar="IP", help="Where other nodes of a gang reach it.")] = None,
    cpus: Annotated[Text, typer.Option(metavar="N", help="How many CPUs it offers.")] = None,
    ram: Annotated[Text, typer.Option(metavar="SIZE", help="How much RAM it offers.")] = None,
    cards: Annotated[
        Text,
        typer.Option(metavar="INDEX|UUID,...", help="The cards it offers. [default: CUDA_VISIBLE_DEVICES]"),
    ] = None,
    simulate: Annotated[
        Text, typer.Option(metavar="CARDS", help="Simulated cards: type:MiB[:unified],...")
    ] = None,
    run_as: Annotated[
        Text, typer.Option(metavar="ACCOUNT", help="Run jobs as this account. Needs root.")
    ] = None,
    user_map: Annotated[
        Text, typer.Option(metavar="PERSON=ACCOUNT,...", help="An account for each person.")
    ] = None,
    cgroups: Annotated[
        bool | None, typer.Option(help="Whether to use cgroups where it may. [default: yes]")
    ] = None,
    containers: Annotated[
        Text, typer.Option(metavar="ENGINE", help="auto, docker, podman or off. [default: auto]")
    ] = None,
    mps: Annotated[bool | None, typer.Option(help="Run jobs that share a card under NVIDIA MPS.")] = None,
    memory_wait: Annotated[
        Text, typer.Option(help="How long a launch waits for memory. [default: 20s]")
    ] = None,
    log_cap: Annotated[Text, typer.Option(metavar="SIZE", help="The largest log. [default: 2GiB]")] = None,
    keep_caches: Annotated[
        Text, typer.Option(help="How long an unused cache is kept. [default: 30d]")
    ] = None,
    write_unit: Annotated[
        Text, typer.Option(metavar="PATH", help="Enrol, write a systemd unit (- prints it), and exit.")
    ] = None,
) -> None:
    """Run jobs on this machine. Options are remembered; the value `none` clears one."""
    from gpufleet.files import data_folder

    settings = {
        "name": name,
        "address": address,
        "cpus": cpus,
        "ram": ram,
        "cards": cards,
        "simulate": simulate,
        "run_as": run_as,
        "cgroups": cgroups,
        "containers": containers,
        "mps": mps,
        "memory_wait": memory_wait,
        "log_cap": log_cap,
        "keep_caches": keep_caches,
        "user_map": pairs("--user-map", user_map.split(",")) if user_map and user_map != "none" else user_map,
    }
    options = {"home": home or data_folder("worker"), "server": server, "token": token, "ca_cert": ca_cert}
    given = {key: value for key, value in settings.items() if value is not None}
    become("worker", "pynvml", "worker", options | {"write_unit": write_unit, "settings": given})


def pairs(option: str, items: list[str]) -> dict[str, str]:
    if bad := [item for item in items if "=" not in item]:
        raise UserError(f"{option}: {bad[0]!r} has no =; write NAME=value")
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items)}


@app.command(context_settings=_PASSED_ON)
def sim(context: typer.Context) -> None:
    """Try the scheduler on a trace, with no server: pack, predict or replay."""
    become("scheduler.sim", "numpy", "server", None, *context.args)


@app.command(context_settings=_PASSED_ON)
def train(context: typer.Context) -> None:
    """Train a job file's adapter, or its sweep, on this machine, with no server."""
    become("trainer", "transformers", "train", None, *context.args)


@app.command(context_settings=_PASSED_ON)
def selftest(context: typer.Context) -> None:
    """Prove training on this machine's cards, or on its CPU, with no server or network."""
    become("trainer.selftest", "transformers", "train", None, *context.args)


@app.command()
def mcp() -> None:
    """Serve the fleet to an assistant, by the Model Context Protocol on standard input and output."""
    if importlib.util.find_spec("mcp") is None:
        raise UserError('This needs the mcp extra. In a clone of gpufleet, run: pip install ".[mcp]"')
    from gpufleet.client import Client
    from gpufleet.integrations.mcp_server import serve

    serve(Client())
