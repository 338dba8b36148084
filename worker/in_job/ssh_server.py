"""An SSH server for one connection, on standard input and output.

It asks for no login, as the tunnel that leads here has checked the person. It can do only what its job can.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import termios
import threading
from functools import partial
from typing import Any

import asyncssh

from gpufleet.tunnel.stream import first_of
from worker.sessions import pipes
from worker.supervisor.spawning import exit_status
from worker.supervisor.terminal import open_terminal

READ_BYTES = 64 * 1024
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
Client = asyncssh.SSHServerProcess[bytes]
Reader = asyncio.StreamReader | asyncssh.SSHReader[bytes]
Writer = asyncio.StreamWriter | asyncssh.SSHWriter[bytes]


class _Server(asyncssh.SSHServer):
    """Allows forwarding, by which an editor reaches the helper that it starts in the job."""

    def begin_auth(self, username: str) -> bool:
        return False

    # The library's own forwarder can lose the first bytes of a program that speaks first.
    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        if dest_host not in _LOOPBACK:  # That may take long, so a failure only closes the connection.
            return partial(_forward, {"host": dest_host, "port": dest_port})
        with contextlib.suppress(OSError, OverflowError):
            return partial(_forward, {"sock": socket.create_connection((dest_host, dest_port), timeout=5)})
        return False

    def unix_connection_requested(self, dest_path: str) -> Any:
        with contextlib.suppress(OSError):
            (target := socket.socket(socket.AF_UNIX)).connect(dest_path)
            return partial(_forward, {"sock": target})
        return False


async def _copy(source: Reader, target: Writer, passes_end: bool = True) -> None:
    while data := await source.read(READ_BYTES):
        target.write(data)
        await target.drain()
    if passes_end:
        target.write_eof()


async def _forward(target: dict[str, Any], from_client: Reader, to_client: Writer) -> None:
    with contextlib.closing(to_client), contextlib.suppress(OSError, OverflowError, asyncssh.Error):
        from_target, to_target = await asyncio.open_connection(**target)
        with contextlib.closing(to_target):
            await pipes.all_of(_copy(from_client, to_target), _copy(from_target, to_client))


class _Files(asyncssh.SFTPServer):
    def exit(self) -> None:
        """End with a status, without which OpenSSH's scp takes the copy for failed."""
        self.channel.exit(0)


async def _run(ways_in: dict[str, list[str]], client: Client) -> None:
    arguments = ["-c", client.command] if client.command else []
    if client.term_type:
        client.exit(await _on_a_terminal([*ways_in["terminal"], *arguments], client))
    else:
        client.exit(await _on_pipes([*ways_in["plain"], *arguments], client))


async def _on_pipes(argv: list[str], client: Client) -> int:
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    assert process.stdin and process.stdout and process.stderr

    async def feed(stdin: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError, asyncssh.Error, asyncssh.SignalReceived):
            while data := await client.stdin.read(READ_BYTES):
                stdin.write(data)
                await stdin.drain()
        stdin.close()
        await client.wait_closed()

    streams = ((process.stdout, client.stdout), (process.stderr, client.stderr))
    output = pipes.all_of(*(_copy(*pair, passes_end=False) for pair in streams), process.wait())
    await first_of(feed(process.stdin), output, client.wait_closed())
    return _status_of(process)


async def _on_a_terminal(argv: list[str], client: Client) -> int:
    columns, rows = client.term_size[:2]
    master, (slave, *_) = open_terminal({"rows": rows, "columns": columns})
    os.set_blocking(master, False)

    async def type_in() -> None:
        with contextlib.suppress(asyncssh.Error):
            while not client.stdin.at_eof():
                try:
                    await pipes.write_all(master, await client.stdin.read(READ_BYTES))
                except asyncssh.TerminalSizeChanged as size:
                    termios.tcsetwinsize(master, (size.height, size.width))
            await client.wait_closed()

    async def show() -> None:
        while True:
            client.stdout.write(await pipes.read(master, READ_BYTES))
            await client.stdout.drain()

    with open(master, "rb", buffering=0) as terminal, open(slave, "rb"):
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=os.environ | {"TERM": client.term_type or ""},
            start_new_session=True,
            preexec_fn=partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0),
        )
        await first_of(type_in(), show(), process.wait(), client.wait_closed())
        with contextlib.suppress(BrokenPipeError):
            client.stdout.write(b"".join(terminal.read(READ_BYTES) or b"" for _ in range(64)))
    return _status_of(process)


def _status_of(process: asyncio.subprocess.Process) -> int:
    """Return a program's exit status, or hang up on it if its client has left first."""
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGHUP)
    return exit_status(-signal.SIGHUP if process.returncode is None else process.returncode)


def _stdio_as_socket() -> tuple[socket.socket, threading.Thread]:
    """Return a socket that is joined to standard input and output, and the thread that writes the output."""
    ours, theirs = socket.socketpair()

    def copy(source: int, target: int) -> None:
        with contextlib.suppress(OSError), open(target, "wb", closefd=False) as out:
            while data := os.read(source, READ_BYTES):
                out.write(data)
                out.flush()
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_WR)

    ends = ((0, ours.fileno()), (ours.fileno(), 1))
    threads = [threading.Thread(target=copy, args=pair, daemon=True) for pair in ends]
    for thread in threads:
        thread.start()
    return theirs, threads[1]


async def main(ways_in: dict[str, list[str]]) -> None:
    # The client's leaving shows as the end of the input, and its programs must be hung up on first.
    signal.signal(signal.SIGHUP, lambda *_: None)
    connection_end, output = _stdio_as_socket()
    connection = await asyncssh.run_server(
        connection_end,
        server_factory=_Server,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        process_factory=partial(_run, ways_in),
        encoding=None,
        line_editor=False,
        sftp_factory=_Files,
        allow_scp=True,
        gss_host=None,
    )
    await connection.wait_closed()
    await asyncio.to_thread(output.join, 5)


if __name__ == "__main__":
    with contextlib.suppress(asyncssh.Error, ConnectionError):
        asyncio.run(main(json.loads(sys.argv[1])))
