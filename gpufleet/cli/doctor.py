"""The command that checks this machine and its connection to the server."""

import importlib.util
import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.checks import Check
from gpufleet.cli.options import Json
from gpufleet.errors import UserError

app = typer.Typer()
MAX_SKEW_S = 5


@app.command()
def doctor(
    home: Annotated[
        Path | None, typer.Option(help="A worker's home. [default: ~/.local/share/gpufleet/worker]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine's driver, torch, disk, clock and connection, and say how to fix each."""
    from dataclasses import asdict

    from gpufleet.cli import output
    from gpufleet.files import data_folder

    home = (home or data_folder("worker")).expanduser().absolute()
    with output.remarks.status("Checking"):
        checks = [*_of_host(home), *_of_server(home)]
    if as_json:
        print(json.dumps([asdict(check) for check in checks], indent=2))
    else:
        output.print_table(
            ("CHECK", "", "FOUND", "FIX"), ((c.name, c.status, c.found, c.fix) for c in checks)
        )
    raise typer.Exit(int(any(check.status == "fail" for check in checks)))


def _of_host(home: Path) -> list[Check]:
    import subprocess

    if importlib.util.find_spec("pynvml") is None:
        return [
            Check(
                "worker",
                "warn",
                "Only the client is installed.",
                'To run jobs here: pip install ".[worker,train]"',
            )
        ]
    result = subprocess.run(
        [sys.executable, "-P", "-m", "worker.doctor", home], capture_output=True, text=True
    )
    if result.returncode:
        return [Check("worker", "fail", "".join(result.stderr.splitlines()[-1:]), "Reinstall gpufleet.")]
    return [Check(**check) for check in json.loads(result.stdout)]


def _of_server(home: Path) -> list[Check]:
    """Check the connection and the clock, as the worker in `home` if there is one, and else as the user."""
    from gpufleet import schemas
    from gpufleet.connection import Connection, find_connection
    from gpufleet.session import Session

    try:
        node = Connection.load(home / "credential.json")
        client = Session(node or find_connection())
        sent_s = time.time()
        me = client.call(schemas.Identity, "GET", "/worker/whoami" if node else "/me")
        answered_s = time.time()
    except UserError as error:
        fix = "Check the address, the firewall and the credential."
        return [
            Check("connection", "fail", str(error), fix),
            Check("clock", "warn", "Not compared: no connection."),
        ]
    who = f"{client.connection.url}, as {'the node ' if node else ''}{me.username}"
    skew_s = (sent_s + answered_s) / 2 - me.server_time.timestamp()
    clock = Check("clock", "ok", f"{abs(skew_s):.1f} s from the server's")
    if abs(skew_s) > MAX_SKEW_S + answered_s - sent_s:
        found = f"{abs(skew_s):.0f} s {'ahead of' if skew_s > 0 else 'behind'} the server's"
        clock = Check("clock", "warn", found, "Turn on time sync: sudo timedatectl set-ntp true")
    return [Check("connection", "ok", f"{who}, in {1000 * (answered_s - sent_s):.0f} ms"), clock]
