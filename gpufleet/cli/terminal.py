"""Joining this terminal to one in a job, and coming back to it after a lost connection."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
from collections.abc import Iterator

from gpufleet.cli import stdio
from gpufleet.connection import Connection
from gpufleet.tunnel.client import until_exit
from gpufleet.tunnel.dialling import open_stream
from gpufleet.tunnel.messages import MAIN, Ask, Data
from gpufleet.tunnel.stream import Closed, Stream, TunnelError, first_of

RETRY_S = 0.5
_CTRL_C, _CTRL_D = b"\x03", b"\x04"
# Leaves the alternate screen where the cursor is, and undoes what else a full-screen program may have set.
_AS_IT_WAS = b"\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b[0m\r\n"
# Others, such as xterm-kitty, are seldom installed on a host.
_COMMON_TERMINALS = re.compile(r"(xterm|screen|tmux)(-256color)?|linux|vt100|vt220|dumb")


@contextlib.contextmanager
def _raw_input() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> dict[str, int]:
    for descriptor in (0, 1):
        with contextlib.suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return {"rows": size.lines, "columns": size.columns}
    return {"rows": shutil.get_terminal_size().lines, "columns": shutil.get_terminal_size().columns}


class RemoteTerminal:
    def __init__(self, connection: Connection, job_id: int, ask: Ask) -> None:
        self._connection, self._job_id, self._ask = connection, job_id, ask
        self._offset: int | None = None
        self._is_connected = False
        self._status: int | None = None

    def run(self) -> int | None:
        """Return the exit status of the terminal's program, or None if the person left it running."""
        with _raw_input():
            try:
                asyncio.run(self._run())
            finally:
                if self._status is None and self._offset is not None and os.isatty(1):
                    os.write(1, _AS_IT_WAS)
        return self._status

    async def _run(self) -> None:
        self._outgoing: asyncio.Queue[bytes | None] = asyncio.Queue(64)
        """What was typed; None stands for a change of size."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._on_resize)
        await first_of(self._read_keys(), self._stay_connected())

    def _on_resize(self) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._outgoing.put_nowait(None)

    async def _read_keys(self) -> None:
        """Queue what is typed. Return once the person leaves: by `~.` on a new line, as in ssh."""
        typed, before, is_keyboard = stdio.start_reading(), b"\r", os.isatty(0)
        while data := await typed.get():
            if is_keyboard:
                if re.search(rb"[\r\n]~\.", before + data) or (_CTRL_C in data and not self._is_connected):
                    return
                was_held, before = before.endswith((b"\r~", b"\n~")), (before + data)[-2:]
                data = (b"~" * was_held + data)[: -1 if before in (b"\r~", b"\n~") else None]
            await self._outgoing.put(data)
        while not is_keyboard:
            # Each program that reads the terminal in turn needs an end of input of its own.
            await asyncio.sleep(1)
            await self._outgoing.put(_CTRL_D)

    async def _stay_connected(self) -> None:
        has_said = False
        while self._status is None:
            try:
                await self._connect()
            except TunnelError as error:
                if error.status < 500 or self._offset is None or self._ask.target != "terminal":
                    raise
                if self._is_connected or not has_said:
                    has_said = True
                    await stdio.write(2, b"\r\n[The connection is lost. Trying again; Ctrl-C leaves.]\r\n")
                self._is_connected = False
                await asyncio.sleep(RETRY_S)

    async def _connect(self) -> None:
        term = os.environ.get("TERM", "")
        term = term if _COMMON_TERMINALS.fullmatch(term) else "xterm-256color"
        ask = self._ask.model_copy(update={"term": term, "offset": self._offset, **_size()})
        stream, ready = await open_stream(self._connection, self._job_id, ask)
        if self._offset is not None:
            await stdio.write(2, b"[Connected again.]\r\n")
        self._offset, self._is_connected = ready.offset or 0, True
        async with stream:
            sending = asyncio.create_task(self._send(stream))
            try:
                self._status = await until_exit(stream, self._job_id, self._show, self._skip_to)
            finally:
                sending.cancel()

    async def _send(self, stream: Stream) -> None:
        with contextlib.suppress(Closed):
            while True:
                data = await self._outgoing.get()
                await (stream.tell(**_size()) if data is None else stream.write(data))

    async def _show(self, data: Data) -> None:
        await stdio.write(1, data.payload)
        self._skip_to((self._offset or 0) + len(data.payload) * (data.channel == MAIN))

    def _skip_to(self, offset: int) -> None:
        self._offset = offset
