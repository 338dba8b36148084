"""Serving the ASGI application with uvicorn."""

import asyncio
import errno
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import uvicorn
from django.conf import settings
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fleet.core import blobs
from fleet.messaging import longpoll
from gpufleet.errors import UserError
from gpufleet.files import raise_open_file_limit
from gpufleet.units import MIB

# A Python that is built to run on old systems, such as conda's, lacks this name in `socket`.
TCP_NOTSENT_LOWAT = 25


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            advice = "Stop what is using it, or give another --port."
            raise UserError(f"Port {port} is in use. {advice}") from None
        raise UserError(f"Can't listen on {host}, port {port} ({error}). Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Connections inherit these. The kernel holds little for a client that stops reading, and then drops it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * settings.STALL_TIMEOUT_S))
    listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, blobs.SENT_AT_ONCE)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    raise_open_file_limit()
    return listener


def check_certificate(cert: str | None, key: str | None) -> None:
    if bool(cert) != bool(key):
        raise UserError("--tls-cert and --tls-key go together. Give both, or neither.")
    try:
        if cert:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        advice = "Give a PEM certificate and its plain key."
        raise UserError(f"Can't use {cert} with {key} ({error}). {advice}") from None


class _Protocol(HttpToolsProtocol):
    """Closes a connection that never finishes a request's headers, which uvicorn would keep for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._hang_up = partial(
            asyncio.get_running_loop().call_later, settings.STALL_TIMEOUT_S, transport.abort
        )
        self._deadline = self._hang_up()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._deadline.cancelled():
            self._deadline = self._hang_up()

    def on_headers_complete(self) -> None:
        self._deadline.cancel()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)


class _Server(uvicorn.Server):
    on_ready: Callable[[], None]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        longpoll.release_polls()
        await super().shutdown(sockets)


def serve(
    listeners: list[socket.socket],
    on_ready: Callable[[], None],
    tls_cert: str | None = None,
    tls_key: str | None = None,
    on_stop: Callable[[], None] = lambda: None,
) -> NoReturn:
    """Serve until SIGTERM or Ctrl-C, then exit the process."""
    config = uvicorn.Config(
        "fleet.asgi:application",
        http=_Protocol,
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
        forwarded_allow_ips=settings.TRUSTED_PROXIES,
        ws_max_size=16 * MIB,
        ws_per_message_deflate=False,
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
    )
    server = _Server(config)
    server.on_ready = on_ready
    # After shutting down, uvicorn sends the signal again, to whatever handled it before.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run(listeners)
    on_stop()
    sys.stdout.flush()
    # A request thread in the middle of a transfer would hold up a normal exit. All that counts is committed.
    os._exit(0)
