"""One connection between a rank and the coordinator: authenticated, with heartbeats both ways."""

import contextlib
import hmac
import queue
import secrets
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from .frames import BadFrame, Frame, read_frame

# All that a stranger can make us allocate.
_HANDSHAKE_BYTES = 4096
_BEATS_PER_LIVENESS = 6
# Ranks of revision 1, which is release 0.1.0, send no pulses, and can train only as they did then.
REVISION = 2


class WrongKey(ConnectionError):
    pass


class Channel:
    """A connection whose sends never block, and whose receives time out after `liveness_s` of silence."""

    def __init__(self, connection: socket.socket, liveness_s: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(liveness_s)
        self.bytes_sent = 0
        self.is_patient = False
        """Whether silence is borne, because the peer is known to be alive."""
        self._socket = connection
        self._beat_s = liveness_s / _BEATS_PER_LIVENESS
        self._outbox: queue.SimpleQueue[list[memoryview] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, name="channel writer", daemon=True)

    def admit(self, key: str) -> dict[str, Any]:
        """Run the coordinator's half of the handshake, and return what the rank says about itself."""
        nonce = secrets.token_hex(16)
        self._write(Frame("challenge", {"nonce": nonce}).pieces())
        hello = self._expect("hello")
        if not _proves(hello, key, "rank", nonce):
            self._write(Frame("wrong key").pieces())
            raise WrongKey
        self._write(Frame("welcome", {"proof": _proof(key, "hub", hello.get("nonce"))}).pieces())
        self._start_unless_raw(hello)
        return hello

    def introduce(self, key: str, about: dict[str, Any]) -> None:
        """Run the rank's half of the handshake. The coordinator must prove the key too."""
        nonce, proof = secrets.token_hex(16), _proof(key, "rank", self._expect("challenge").get("nonce"))
        self._write(Frame("hello", {**about, "nonce": nonce, "proof": proof}).pieces())
        if not _proves(self._expect("welcome"), key, "hub", nonce):
            raise WrongKey
        self._start_unless_raw(about)

    def _start_unless_raw(self, hello: dict[str, Any]) -> None:
        """Start the heartbeats. A raw channel has none: it carries plain text, from the rank only."""
        if not hello.get("raw"):
            self._writer.start()

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive_text(self) -> str:
        """Wait for the next piece of text on a raw channel. Return "" at its end."""
        self._socket.settimeout(None)
        return self._socket.recv(65536).decode(errors="replace")

    def _expect(self, kind: str) -> dict[str, Any]:
        frame = read_frame(self._socket.recv_into, _HANDSHAKE_BYTES)
        if frame.kind != kind:
            raise WrongKey if frame.kind == "wrong key" else BadFrame(f"the handshake lacks its {kind}")
        return frame.fields

    def send(self, frame: Frame) -> None:
        self._outbox.put(frame.pieces())

    def receive(self) -> Frame:
        read_into = partial(self._patiently, self._socket.recv_into)
        while (frame := read_frame(read_into)).kind == "beat":
            pass
        return frame

    def _patiently(self, transfer: Callable[[memoryview], int], view: memoryview) -> int:
        while True:
            try:
                return transfer(view)
            except TimeoutError as error:
                # With an errno, it is the kernel that has given the connection up.
                if error.errno or not self.is_patient:
                    raise

    def finish(self) -> None:
        """Send what is queued, and then the end of the stream."""
        self._outbox.put(None)

    def close(self) -> None:
        """Flush and close the socket. Call this from the receiving thread, once that has stopped reading."""
        self.finish()
        if self._writer.is_alive():
            self._writer.join()
        self._socket.close()

    def _write_all(self) -> None:
        with contextlib.suppress(OSError):
            while (pieces := self._next_pieces()) is not None:
                self._write(pieces)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _next_pieces(self) -> list[memoryview] | None:
        try:
            return self._outbox.get(timeout=self._beat_s)
        except queue.Empty:
            return Frame("beat").pieces()

    def _write(self, pieces: list[memoryview]) -> None:
        # `sendall` would apply the timeout to a whole payload, which a slow link may need minutes for.
        for piece in pieces:
            while piece:
                sent = self._patiently(self._socket.send, piece)
                self.bytes_sent += sent
                piece = piece[sent:]


def _proof(key: str, role: str, nonce: object) -> str:
    return hmac.new(key.encode(), f"{role} {nonce!a}".encode(), "sha256").hexdigest()


def _proves(fields: dict[str, Any], key: str, role: str, nonce: str) -> bool:
    return hmac.compare_digest(ascii(fields.get("proof")), ascii(_proof(key, role, nonce)))
