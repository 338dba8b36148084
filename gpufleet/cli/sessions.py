"""Commands for working inside a job: a shell, a command, a forwarded port, and SSH."""

import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.job_options import NOT_FOR_SESSIONS, DryRun, as_command, with_job_options
from gpufleet.cli.options import JobId, Json, connect
from gpufleet.errors import InvalidInput, UserError
from gpufleet.states import JobState

if TYPE_CHECKING:
    from gpufleet import schemas
    from gpufleet.client import Client
    from gpufleet.tunnel.messages import Ask

app = typer.Typer()
Node = Annotated[str | None, typer.Option(help="Of a job on several nodes; by default, the first.")]
IdleLimit = Annotated[str | None, typer.Option(help="End it once it is unused this long. [default: 1h]")]
HOST_SUFFIX = ".gpufleet"
CHECK_EVERY_S = 2


def _ask(**fields: Any) -> "Ask":
    from pydantic import ValidationError

    from gpufleet.tunnel.messages import Ask

    try:
        return Ask(**fields)
    except ValidationError as error:
        raise InvalidInput.from_pydantic(error.errors()) from None


@app.command(context_settings={"allow_interspersed_args": False})
@with_job_options(without=NOT_FOR_SESSIONS)
def shell(
    job: dict[str, Any],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="In place of bash.")
    ] = None,
    idle_limit: IdleLimit = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Only queue it, as for SSH or an editor.")
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Queue for a terminal on the fleet. The job ends when you leave its shell."""
    from gpufleet.cli.submit_output import send
    from gpufleet.spec import JobSpec

    if command and (detach or as_json):
        raise UserError("A shell's command starts only once it is opened. Use `gpufleet run`.")
    spec = JobSpec.parse(
        job | {"kind": "shell", "command": as_command(command) if command else None, "idle_limit": idle_limit}
    )
    raise typer.Exit(send(spec, Path(), not (detach or as_json), dry_run, as_json))


def enter_new_shell(client: "Client", job: "schemas.Job") -> int:
    from gpufleet.cli import following, output

    try:
        following.until_running(client, job.id)
    except KeyboardInterrupt:
        client.cancel(job.id)
        output.remark(f"Job {job.id} is given up.")
        raise
    if not (job.spec.get("resources") or {}).keys() & {"gpus", "vram"}:
        output.remark("It has no card. --gpus 1 asks for one.")
    return _attach(client, job.id, None)


@app.command()
def attach(job_id: JobId, node: Node = None) -> None:
    """Open a job's terminal, or come back to it. `~.` on a new line leaves it running."""
    from gpufleet.cli import following

    client = connect()
    following.until_running(client, job_id)
    raise typer.Exit(_attach(client, job_id, node))


def _attach(client: "Client", job_id: int, node: str | None) -> int:
    from gpufleet.cli import output
    from gpufleet.cli.terminal import RemoteTerminal
    from gpufleet.tunnel.stream import TunnelError

    try:
        status = RemoteTerminal(client.connection, job_id, _ask(target="terminal", node=node)).run()
    except TunnelError as error:
        if error.status in (409, 410) and (why := _why_stopped(client, job_id)):
            raise UserError(why) from None
        raise
    if status is None:
        output.remark(f"Job {job_id} goes on. `gpufleet attach {job_id}` comes back to it.")
    return status or 0


def _why_stopped(client: "Client", job_id: int) -> str:
    """Wait a moment for a job that is stopping, and say what became of it."""
    for _ in range(40):
        job = client.job(job_id)
        if job.state.ended:
            return f"Job {job_id} has ended ({job.state}). {job.detail}"
        if job.state == JobState.QUEUED:
            why = job.attempts[-1].detail
            return f"Job {job_id} is queued again. {why} `gpufleet attach {job_id}` waits for it."
        time.sleep(0.25)
    return ""


@app.command("exec")
def execute(
    job_id: JobId,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="A single quoted word runs in bash.")
    ] = None,
    tty: Annotated[
        bool | None, typer.Option("--tty/--no-tty", "-t/-T", help="[default: if this is a terminal]")
    ] = None,
    node: Node = None,
) -> None:
    """Run a command in a running job. Its input, output, errors and exit status pass through."""
    from gpufleet.cli.terminal import RemoteTerminal
    from gpufleet.tunnel.messages import as_argv

    ask = _ask(target="exec", node=node, command=as_argv(as_command(command or [])))
    if all(map(os.isatty, (0, 1, 2))) if tty is None else tty:
        status = RemoteTerminal(connect().connection, job_id, ask).run()
        raise typer.Exit(129 if status is None else status)
    raise typer.Exit(_on_stdio(connect(), job_id, ask))


def _on_stdio(client: "Client", job_id: int, ask: "Ask") -> int:
    import asyncio

    from gpufleet.cli import stdio
    from gpufleet.tunnel import client as tunnels

    return asyncio.run(tunnels.execute(client.connection, job_id, ask, stdio.standard_input(), stdio.show))


@app.command()
def forward(
    job_id: JobId,
    ports: Annotated[
        str, typer.Argument(metavar="LOCAL[:REMOTE]", help="LOCAL may be 0, for any free port.")
    ],
    node: Node = None,
) -> None:
    """Forward a local port to one of a job's: by default a service's own, or else the same number."""
    import asyncio

    from gpufleet.cli import output
    from gpufleet.connection import Unreachable
    from gpufleet.tunnel import client as tunnels
    from gpufleet.tunnel.stream import first_of

    given = re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", ports)
    if not given or max(map(int, given.groups("1"))) > 65535 or given[2] == "0":
        raise UserError(f"{ports!r:.40} is not LOCAL or LOCAL:REMOTE, with ports up to 65535. Try 8888:8888.")
    client = connect()
    remote = int(given[2]) if given[2] else None if client.job(job_id).service else int(given[1]) or None
    ask = _ask(target="port", node=node, port=remote)

    async def until_it_ends() -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            try:
                job = await asyncio.to_thread(client.job, job_id)
            except Unreachable:
                continue
            if job.state.ended:
                raise UserError(f"Job {job_id} has ended ({job.state}). {job.detail}")

    async def run() -> None:
        await tunnels.check_port(client.connection, job_id, ask)
        with tunnels.listen_locally(int(given[1])) as listener:
            theirs = f"port {remote}" if remote else "the port"
            print(
                f"127.0.0.1:{listener.getsockname()[1]} leads to {theirs} of job {job_id}, until Ctrl-C.",
                flush=True,
            )
            serving = tunnels.forward(
                client.connection, job_id, ask, listener, lambda e: output.remark(str(e))
            )
            await first_of(serving, until_it_ends())

    asyncio.run(run())


@app.command("ssh-config")
def ssh_config() -> None:
    """Print lines for ~/.ssh/config, by which ssh, scp, rsync and editors reach job-12 or NAME.gpufleet."""
    proxy = shlex.join([sys.executable, "-P", "-m", "gpufleet", "ssh-proxy"]).replace("%", "%%")
    numbered = " ".join(f"job-{digit}*" for digit in range(1, 10))
    print(
        f"Host {numbered} *{HOST_SUFFIX}\n"
        f"  ProxyCommand {proxy} %h\n"
        "  # The gpufleet server vouches for the job, whose key is new for each connection.\n"
        "  StrictHostKeyChecking no\n"
        "  UserKnownHostsFile /dev/null\n"
        "  LogLevel ERROR\n"
        "  ForwardAgent no"
    )


@app.command("ssh-proxy", hidden=True)
def ssh_proxy(host: str) -> None:
    """Join standard input and output to an SSH server in the job that `host` names."""
    client = connect()
    raise typer.Exit(
        _on_stdio(client, _job_named(client, host.lower().removesuffix(HOST_SUFFIX)), _ask(target="ssh"))
    )


def _job_named(client: "Client", name: str) -> int:
    """Find a job by its id, or by its name among the caller's running jobs. ssh gives names in lower case."""
    from gpufleet import schemas

    if numbered := re.fullmatch(r"(?:job-)?([0-9]{1,18})", name):
        return int(numbered[1])
    me = client.call(schemas.Identity, "GET", "/me").username
    found = [
        job.id
        for job in client.jobs(state=["running"], owner=me)
        if job.name.lower().replace(" ", "-") == name
    ]
    if len(found) != 1:
        has = f"Your jobs {', '.join(map(str, found))} are all" if found else "You have no running job"
        raise UserError(f"{has} named {name}. `gpufleet jobs` lists them; name one as job-ID.")
    return found[0]
