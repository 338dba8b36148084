"""One node's part of a link test. The two nodes take turns to listen, as they may share a machine.

A turn uses what a job on several nodes does: the listener's address and the attempt's port, and then a port
that the kernel picks, on the address that gloo and NCCL would announce. It reports what happened, and
the server names the cause.
"""

import contextlib
import errno
import hashlib
import hmac
import json
import os
import queue
import select
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

RETRY_S = 0.1
PINGS, MOST_PING_S = 50, 1.0
# The start of a transfer is TCP's slow start, or a shaper's burst.
WARM_UP_SHARE = 0.2
CHUNK_BYTES = 1024**2
_TOKEN_BYTES, _MESSAGE_BYTES = 32, 512
_ERRORS = {
    errno.ECONNREFUSED: "refused",
    errno.EHOSTUNREACH: "no_host",
    errno.ENETUNREACH: "no_route",
    errno.EPERM: "forbidden",
    errno.EACCES: "forbidden",
}
Facts = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    rank: int
    addresses: list[str]
    port: int
    key: str
    duration_s: float
    timeout_s: float
    interface: str = ""

    def token(self, role: str) -> bytes:
        """Return the bytes by which an end shows that it belongs to this attempt."""
        return hashlib.sha256(f"{role} {self.key}".encode()).digest()


class Stranger(OSError):
    """Something other than the peer took the connection."""


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionResetError("the other end closed the connection")
        data += more
    return data


def _send(link: socket.socket, **message: Any) -> None:
    link.sendall(json.dumps(message).encode().ljust(_MESSAGE_BYTES))


def _receive(link: socket.socket) -> Facts:
    message: Facts = json.loads(_read(link, _MESSAGE_BYTES))
    return message


def _open_port(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _retried(act: Callable[[], socket.socket], timeout_s: float) -> socket.socket:
    """Repeat `act` until it works, as the peer may not have begun its turn, or ended its last."""
    give_up_s = time.monotonic() + timeout_s
    while True:
        try:
            return act()
        except OSError:
            if time.monotonic() > give_up_s:
                raise
            time.sleep(RETRY_S)


def _addresses_of(interface: str | None = None) -> list[str]:
    """List the IP addresses of one interface, or of all. Those of IPv4 come first."""
    found = [
        entry
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if interface in (None, name) and entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return [entry.address for entry in sorted(found, key=lambda entry: entry.family)]


def _resolved(name: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _is_own(address: str) -> bool:
    return any(one in _addresses_of() or one.startswith("127.") for one in _resolved(address))


def _announced(interface: str) -> str:
    """Return the address that gloo gives its peers: its interface's, or its host name's, or loopback."""
    found = _addresses_of(interface) if interface else filter(_is_own, _resolved(socket.gethostname()))
    return next(iter(found), "127.0.0.1")


class Listener:
    """Answers the peer on the attempt's port and on one that the kernel picks, until the peer is done."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reached, self._done = threading.Event(), threading.Event()
        self._rates: queue.SimpleQueue[float | None] = queue.SimpleQueue()

    def run(self) -> Facts:
        """Take a turn at listening. Return what this node knows of its own address and port."""
        settings = self._settings
        facts: Facts = {"interface": settings.interface, "has_address": _is_own(self._address)}
        facts["addresses"] = [one for one in _addresses_of() if not one.startswith(("127.", "::1", "fe80"))]
        give_up_s = time.monotonic() + settings.timeout_s
        try:
            with (
                _retried(lambda: _open_port(settings.port), settings.timeout_s) as fixed,
                _open_port(0) as picked,
            ):
                offer = {"address": _announced(settings.interface), "port": picked.getsockname()[1]}
                while not self._done.is_set() and (self._reached.is_set() or time.monotonic() < give_up_s):
                    for server in select.select([fixed, picked], [], [], RETRY_S)[0]:
                        with contextlib.suppress(ConnectionError):
                            link = server.accept()[0]
                            threading.Thread(target=self._answer, args=[link, offer], daemon=True).start()
        except OSError as error:
            return facts | {"error": error.strerror or str(error)}
        return facts

    @property
    def _address(self) -> str:
        return self._settings.addresses[self._settings.rank]

    def _answer(self, link: socket.socket, offer: Facts) -> None:
        settings = self._settings
        with link, contextlib.suppress(OSError, ValueError):
            link.settimeout(settings.timeout_s)
            if not hmac.compare_digest(_read(link, _TOKEN_BYTES), settings.token("dialler")):
                return
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.sendall(settings.token("listener"))
            if _receive(link)["for"] == "data":
                self._rates.put(self._measure(link))
                return
            self._reached.set()
            try:
                self._converse(link, offer)
            finally:
                self._done.set()

    def _converse(self, link: socket.socket, offer: Facts) -> None:
        settings = self._settings
        link.settimeout(_longest_turn_s(settings))
        _send(link, **offer)
        while (asked := _receive(link)["ask"]) != "done":
            rate = None
            with contextlib.suppress(queue.Empty):
                rate = self._rates.get(timeout=2 * settings.timeout_s) if asked == "rate" else None
            _send(link, mbit_per_s=rate)

    def _measure(self, link: socket.socket) -> float | None:
        """Receive for the test's duration. Return the rate after the warm-up, or None if the data stopped."""
        buffer, duration_s = bytearray(CHUNK_BYTES), self._settings.duration_s
        counted, since_s = 0, None
        try:
            link.recv_into(buffer)
            began_s = time.monotonic()
            while size := link.recv_into(buffer):
                now_s = time.monotonic()
                if since_s is None:
                    since_s = now_s if now_s > began_s + WARM_UP_SHARE * duration_s else None
                    continue
                counted += size
                if now_s > since_s + (1 - WARM_UP_SHARE) * duration_s:
                    return counted * 8 / 1e6 / (now_s - since_s)
        except OSError:
            return None
        return None


def _longest_turn_s(settings: Settings) -> float:
    return 4 * settings.timeout_s + settings.duration_s + MOST_PING_S


def _connect(settings: Settings, address: str, port: int, purpose: str) -> socket.socket:
    link = socket.create_connection((address, port), settings.timeout_s)
    try:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(settings.token("dialler"))
        if _read(link, _TOKEN_BYTES) == settings.token("listener"):
            _send(link, **{"for": purpose})
            return link
    except OSError:
        pass
    link.close()
    raise Stranger


def _failure(error: Exception, address: str, port: int) -> Facts:
    if isinstance(error, socket.gaierror | UnicodeError):
        what = "no_name"
    elif isinstance(error, Stranger | TimeoutError):
        what = "stranger" if isinstance(error, Stranger) else "timeout"
    else:
        what = _ERRORS.get(getattr(error, "errno", 0), "no_route")
    return {"what": what, "address": address, "port": port, "is_own": _is_own(address)}


def _latency_ms(control: socket.socket) -> float:
    trips_s: list[float] = []
    while len(trips_s) < PINGS and sum(trips_s) < MOST_PING_S:
        began_s = time.perf_counter()
        _send(control, ask="ping")
        _receive(control)
        trips_s.append(time.perf_counter() - began_s)
    return 1000 * statistics.median(trips_s)


def _flood(link: socket.socket) -> None:
    """Send until the listener has had enough and closes the connection, or until nothing gets through."""
    chunk = os.urandom(CHUNK_BYTES)
    with link, contextlib.suppress(OSError):
        while True:
            link.send(chunk)


def dial(settings: Settings) -> Facts:
    """Take a turn at connecting. Return what was measured, and the first thing that failed."""
    address = settings.addresses[1 - settings.rank]
    facts: Facts = {"address": address, "port": settings.port}
    try:
        control = _retried(lambda: _connect(settings, address, settings.port, "control"), settings.timeout_s)
    except (OSError, UnicodeError) as error:
        return facts | {"failure": _failure(error, address, settings.port)}
    with control, contextlib.suppress(OSError):
        control.settimeout(_longest_turn_s(settings))
        offer = _receive(control)
        facts["latency_ms"] = _latency_ms(control)
        try:
            data = _connect(settings, offer["address"], offer["port"], "data")
        except OSError as error:
            facts["failure"] = _failure(error, offer["address"], offer["port"]) | {"is_picked": True}
            data = _connect(settings, address, settings.port, "data")
        _flood(data)
        _send(control, ask="rate")
        facts |= _receive(control)
        _send(control, ask="done")
    if facts.get("mbit_per_s") is None:
        facts.setdefault("failure", {"what": "stalled", "address": address, "port": settings.port})
    return facts


def run(settings: Settings) -> Facts:
    """Take both turns. Rank 0 listens first."""
    turns = [("listened", Listener(settings).run), ("dialled", lambda: dial(settings))]
    return {name: turn() for name, turn in (turns[::-1] if settings.rank else turns)}


def main() -> None:
    settings_file, report_file = map(Path, sys.argv[1:])
    from_the_job = {"key": os.environ["GPUFLEET_ATTEMPT_KEY"]}
    from_the_job["interface"] = os.environ.get("GLOO_SOCKET_IFNAME", "")
    report = run(Settings(**json.loads(settings_file.read_text()) | from_the_job))
    report_file.write_text(json.dumps(report))
    for turn, facts in report.items():
        print(f"As it {turn}: {json.dumps(facts)}")


if __name__ == "__main__":
    main()
