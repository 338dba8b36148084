"""Keeping a pseudo-terminal and its latest output, for clients that come and go."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import termios
from typing import Any

from worker.supervisor import spawning
from worker.supervisor.packets import PACKET_BYTES, tell

KEPT_BYTES = 1024**2
READ_BYTES = 64 * 1024
LAST_OUTPUT_S = 60
_MAIN, _ASIDE = b"\0", b"\1"
# Shown again, these would have the client's terminal type its answers into whatever runs by then.
_QUERIES = re.compile(
    rb"\x1b\[[>=?]?[0-9;]*(c|n|\$p|u)|\x1b\[>0?q|\x1b(\][0-9;]+\?|P[+$]q[^\x1b]*)(\x07|\x1b\\)"
)


def open_terminal(size: dict[str, Any]) -> tuple[int, list[int]]:
    """Return a new terminal's master, and a program's three descriptors on it."""
    master, slave = os.openpty()
    termios.tcsetwinsize(master, (size["rows"], size["columns"]))
    attributes = termios.tcgetattr(slave)
    attributes[0] |= 0o40000  # IUTF8, so that Backspace erases a whole character.
    termios.tcsetattr(slave, termios.TCSANOW, attributes)
    return master, [slave] * 3


class Terminal:
    """The program waits for the quickest client. With none it runs on, and a slower one skips ahead."""

    def __init__(
        self, master: int, process: subprocess.Popen[bytes], listener: socket.socket | None, is_shell: bool
    ) -> None:
        self._master, self._process, self._listener = master, process, listener
        self._is_shell, self._is_stopping = is_shell, False
        self._output, self._end = bytearray(), 0
        self._typed = bytearray()
        self._sent: dict[socket.socket, int] = {}
        """How far into the output each client is."""
        self._redraw_at: tuple[int, int] | None = None
        os.set_blocking(master, False)

    def serve(self, first: socket.socket, request: dict[str, Any]) -> int:
        """Serve clients until the program exits, and return its exit status."""
        wake = spawning.wake_on_signals()
        signal.signal(signal.SIGTERM, self._stop)
        self._greet(first, request | {"offset": 0})
        while self._process.poll() is None:
            is_at_prompt = self._is_shell and os.tcgetpgrp(self._master) == self._process.pid
            if not (self._sent or self._listener) or (self._is_stopping and is_at_prompt):
                os.close(self._master)  # The kernel hangs up on the program.
                return 128 + signal.SIGHUP
            self._step(wake)
        self._read_output(until_empty=True)
        status = spawning.exit_status(self._process.returncode)
        if self._listener:
            self._listener.close()
        for client in reversed(self._sent):  # An older one may be dead, and be waited for in vain.
            with contextlib.suppress(OSError):
                client.settimeout(1 if self._is_stopping else LAST_OUTPUT_S)
                self._send_output(client)
                if self._is_stopping:
                    continue
                tell(client, exit=status)
                # The job may end with this process, so the client must have had all of it.
                while client.recv(PACKET_BYTES):
                    pass
        return status

    def _stop(self, *_: object) -> None:
        """Pass the job's SIGTERM on to the program in the foreground, which then has the job's grace."""
        self._is_stopping = True
        with contextlib.suppress(OSError):
            if (foreground := os.tcgetpgrp(self._master)) > 0:
                os.kill(foreground, signal.SIGTERM)

    def _step(self, wake: int) -> None:
        poll, is_awaited = select.poll(), max(self._sent.values(), default=self._end) == self._end
        poll.register(self._master, select.POLLIN * is_awaited | select.POLLOUT * bool(self._typed))
        for source in (wake, *([self._listener.fileno()] if self._listener else [])):
            poll.register(source, select.POLLIN)
        for client, sent in self._sent.items():
            poll.register(client, select.POLLIN * (not self._typed) | select.POLLOUT * (sent < self._end))
        events = dict(poll.poll(100 if self._redraw_at or self._is_stopping else None))
        if self._redraw_at:
            termios.tcsetwinsize(self._master, self._redraw_at)
            self._redraw_at = None
        if wake in events:
            os.read(wake, 4096)
        if events.get(self._master, 0) & select.POLLIN:
            self._read_output()
        for client in list(self._sent):
            try:
                if events.get(client.fileno(), 0) & ~select.POLLOUT:
                    self._take(client.recv(PACKET_BYTES))
                self._send_output(client)
            except BlockingIOError:
                pass
            except OSError:
                del self._sent[client]
                client.close()
        with contextlib.suppress(BlockingIOError):
            del self._typed[: os.write(self._master, self._typed) if self._typed else 0]
        if self._listener and self._listener.fileno() in events:
            with contextlib.suppress(OSError, ValueError):
                (client := self._listener.accept()[0]).settimeout(5)
                self._greet(client, json.loads(client.recv(PACKET_BYTES)))

    def _greet(self, client: socket.socket, request: dict[str, Any]) -> None:
        """Go on where the client left off. Or else show the latest output, and have the screen redrawn."""
        offset, size = request["offset"], (request["rows"], request["columns"])
        goes_on = offset is not None and self._end - len(self._output) <= offset <= self._end
        tell(client, ready=True, offset=offset if goes_on else self._end)
        if not goes_on:
            client.send(_ASIDE + _QUERIES.sub(b"", self._output[-READ_BYTES:]))
            # Programs redraw only for a size that has changed.
            self._redraw_at, size = size, (size[0], size[1] + 1)
        termios.tcsetwinsize(self._master, size)
        client.setblocking(False)
        self._sent[client] = offset if goes_on else self._end

    def _take(self, packet: bytes) -> None:
        if not packet:
            raise ConnectionResetError
        if packet.startswith(_MAIN):
            self._typed += packet[1:]
        else:
            size = json.loads(packet)
            termios.tcsetwinsize(self._master, (size["rows"], size["columns"]))

    def _read_output(self, until_empty: bool = False) -> None:
        with contextlib.suppress(BlockingIOError):
            # A process that was left behind may never stop writing.
            for _ in range(64 if until_empty else 1):
                self._output += (data := os.read(self._master, READ_BYTES))
                self._end += len(data)
        del self._output[:-KEPT_BYTES]

    def _send_output(self, client: socket.socket) -> None:
        start = self._end - len(self._output)
        if self._sent[client] < start:
            tell(client, offset=start)
            self._sent[client] = start
        while (at := self._sent[client] - start) < len(self._output):
            self._sent[client] += client.send(_MAIN + self._output[at : at + READ_BYTES]) - 1
