"""The commands that run on the server's own host. Each becomes the `fleet` program."""

import os
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from gpufleet.cli.local_programs import Text, become
from gpufleet.files import data_folder

app = typer.Typer()
Home = Annotated[
    Path | None, typer.Option(help="Where its data lives. [default: ~/.local/share/gpufleet/server]")
]
Host = Annotated[str, typer.Option(help="0.0.0.0 lets other machines join.")]
Certificate = Annotated[Path | None, typer.Option(help="A PEM certificate, to serve HTTPS.")]
Key = Annotated[Path | None, typer.Option(help="Its private key.")]
Policy = Annotated[Text, typer.Option(help="How jobs are placed; see docs/scheduling.md.")]
Interval = Annotated[Text, typer.Option(help="How often workers report. [default: 1s]")]


def _become_fleet(command: str, home: Path | None, **options: object) -> NoReturn:
    for name in ("policy", "sync_interval"):
        if value := options.pop(name, None):
            os.environ[f"GPUFLEET_{name.upper()}"] = str(value)
    home = home or Path(os.environ.get("GPUFLEET_HOME") or data_folder("server"))
    become(
        "fleet",
        "django",
        "all" if command == "up" else "server",
        {"command": command, "home": home, **options},
    )


@app.command()
def up(
    home: Home = None,
    host: Host = "127.0.0.1",
    port: int = 8400,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Run no jobs on this machine.")] = False,
    demo: Annotated[
        bool, typer.Option("--demo", help="Add simulated nodes and jobs, in a home of its own.")
    ] = False,
    policy: Policy = None,
    sync_interval: Interval = None,
) -> None:
    """Start the dashboard, API and planner, with a worker for this machine."""
    listening = {"host": host, "port": port, "tls_cert": tls_cert, "tls_key": tls_key}
    settings = {"policy": policy, "sync_interval": sync_interval}
    home = home or (data_folder("demo") if demo else None)
    _become_fleet("up", home, worker=not no_worker, demo=demo, **listening, **settings)


@app.command()
def server(
    home: Home = None,
    host: Host = "127.0.0.1",
    port: int = 8400,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    processes: Annotated[int, typer.Option(min=1, max=64, help="How many answer requests.")] = 2,
    policy: Policy = None,
    sync_interval: Interval = None,
) -> None:
    """Start the production server. It needs GPUFLEET_DATABASE_URL and GPUFLEET_REDIS_URL."""
    listening = {"host": host, "port": port, "tls_cert": tls_cert, "tls_key": tls_key}
    settings = {"policy": policy, "sync_interval": sync_interval}
    _become_fleet("server", home, processes=processes, **listening, **settings)


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="The zip file to write.")], home: Home = None) -> None:
    """Write the server's database, files and keys to one file. The server may be running."""
    _become_fleet("backup", home, file=file)


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(help="What `gpufleet backup` wrote.")],
    home: Home = None,
    pause_queue: Annotated[
        bool, typer.Option("--pause-queue", help="Pause the queued jobs, as some may have run since.")
    ] = False,
) -> None:
    """Load a backup into an empty database, embedded or PostgreSQL."""
    _become_fleet("restore", home, file=file, pause_queue=pause_queue)
