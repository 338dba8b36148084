"""Commands, terminals and SSH in a running job. Its supervisor starts them; this passes their bytes on."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from typing import Any
from weakref import WeakKeyDictionary

from gpufleet.tunnel.messages import ASIDE, MAIN, SHELL, Control, Data, Request
from gpufleet.tunnel.stream import CHUNK_BYTES, Stream, TunnelError, first_of
from worker.launch.runner import Launch
from worker.sessions import pipes
from worker.supervisor.packets import PACKET_BYTES, SESSIONS, TERMINAL, address_of

_ENDING = "The job is ending, and its sessions with it."
_TYPED_AT_ONCE = 4096
_attaching: WeakKeyDictionary[Launch, asyncio.Lock] = WeakKeyDictionary()


class _Session:
    """A connection to one of the processes that the supervisor forks for sessions."""

    def __init__(self, launch: Launch, name: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        try:
            with address_of(launch.folder, name) as address:
                self.socket.connect(address)
        except OSError:
            self.socket.close()
            raise TunnelError("The job is ending, or its supervisor takes no sessions.", 410) from None

    async def ask(self, request: dict[str, Any], pipes: list[int]) -> Control:
        socket.send_fds(self.socket, [json.dumps(request, ensure_ascii=False).encode()], pipes)
        if not isinstance(answer := await self.receive(), Control) or answer.error:
            raise TunnelError(answer.error if isinstance(answer, Control) else _ENDING, 422)
        return answer

    async def send(self, packet: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, packet)

    async def receive(self) -> Control | Data | None:
        try:
            packet = await asyncio.get_running_loop().sock_recv(self.socket, PACKET_BYTES)
        except ConnectionResetError:
            return None
        if packet.startswith(b"{"):
            return Control.model_validate_json(packet)
        return Data(packet[0], packet[1:]) if packet else None


def _run_of(launch: Launch) -> dict[str, Any]:
    run = launch.folder.read("run") or {}
    if "enter" not in run:
        raise TunnelError(
            "The job was started by an older worker, so it can't be entered. Run it again.", 422
        )
    return run


def _terminal_request(run: dict[str, Any], request: Request, argv: list[str], stays: bool) -> dict[str, Any]:
    before = (run.get("terminal") or {}).get("before", [])
    return {
        "argv": [*run["enter"]["terminal"], *(before if stays else []), *(argv or SHELL)],
        "is_shell": not argv,
        "env": {"TERM": request.term or "xterm-256color"},
        "stays": stays,
        **request.model_dump(include={"rows", "columns", "offset"}),
    }


async def attach(launch: Launch, request: Request, stream: Stream) -> None:
    """Join the job's own terminal, which is made at the first time and outlives its clients."""
    run = _run_of(launch)
    asked = _terminal_request(run, request, (run.get("terminal") or {}).get("argv", []), stays=True)
    with contextlib.ExitStack() as stack:
        async with _attaching.setdefault(launch, asyncio.Lock()):
            try:
                session = _Session(launch, TERMINAL)
            except TunnelError:
                if request.offset is not None or (
                    run.get("terminal") and (launch.folder.path / TERMINAL).exists()
                ):
                    raise TunnelError("The job's terminal has been closed.", 410) from None
                session = _Session(launch, SESSIONS)
            stack.enter_context(session.socket)
            ready = await session.ask(asked, [])
        await _join_terminal(session, ready, stream)


async def run_command(launch: Launch, request: Request, stream: Stream) -> None:
    run = _run_of(launch)
    if not request.term:
        return await _run_on_pipes(launch, [*run["enter"]["plain"], *(request.command or SHELL)], stream)
    with (session := _Session(launch, SESSIONS)).socket:
        ready = await session.ask(_terminal_request(run, request, request.command, stays=False), [])
        return await _join_terminal(session, ready, stream)


async def serve_ssh(launch: Launch, request: Request, stream: Stream) -> None:
    """Run an SSH server for one connection, as a process of the job."""
    ways_in = json.dumps({how: [*before, *SHELL] for how, before in _run_of(launch)["enter"].items()})
    await _run_on_pipes(launch, [sys.executable, "-I", "-m", "worker.in_job.ssh_server", ways_in], stream)


async def _join_terminal(session: _Session, ready: Control, stream: Stream) -> None:
    async def show() -> None:
        await stream.tell(ready=True, offset=ready.offset)
        while message := await session.receive():
            if isinstance(message, Data):
                await stream.write(message.payload, message.channel)
            else:
                await stream.tell(**message.model_dump(exclude_unset=True))
        raise TunnelError(_ENDING, 410)

    async def type_in() -> None:
        while True:
            message = await stream.read()
            if isinstance(message, Data):
                for at in range(0, len(message.payload), _TYPED_AT_ONCE):
                    await session.send(bytes([MAIN]) + message.payload[at : at + _TYPED_AT_ONCE])
            elif message.rows and message.columns:
                await session.send(message.model_dump_json(include={"rows", "columns"}).encode())

    await first_of(show(), type_in(), stream.closed.wait())


async def _run_on_pipes(launch: Launch, argv: list[str], stream: Stream) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context((session := _Session(launch, SESSIONS)).socket)
        with contextlib.ExitStack() as theirs:
            ours, passed = [], []
            for mode in ("wb", "rb", "rb"):
                own, other = os.pipe()[:: -1 if mode == "wb" else 1]
                os.set_blocking(own, False)
                ours.append(stack.enter_context(open(own, mode, buffering=0)))
                passed.append(other)
                theirs.callback(os.close, other)
            await session.ask({"argv": argv, "env": {}}, passed)
        await stream.tell(ready=True)

        async def feed() -> None:
            with contextlib.suppress(BrokenPipeError):
                while data := await stream.read_bytes():
                    await pipes.write_all(ours[0].fileno(), data)
            ours[0].close()
            while True:  # What the program no longer reads must not hold its sender up.
                await stream.read()

        async def copy(descriptor: int, channel: int) -> None:
            while data := await pipes.read(descriptor, CHUNK_BYTES):
                await stream.write(data, channel)

        async def report() -> None:
            await pipes.all_of(copy(ours[1].fileno(), MAIN), copy(ours[2].fileno(), ASIDE))
            if not isinstance(ending := await session.receive(), Control):
                raise TunnelError(_ENDING, 410)
            await stream.tell(exit=ending.exit)

        await first_of(feed(), report(), stream.closed.wait())
