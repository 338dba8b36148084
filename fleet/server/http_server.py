"""Serving the ASGI application with uvicorn."""

import errno
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from typing import NoReturn

import uvicorn
from django.conf import settings

from fleet.messaging import longpoll
from gpufleet.errors import UserError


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


class _Server(uvicorn.Server):
    on_ready: Callable[[], None]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        longpoll.release_polls()
        await super().shutdown(sockets)


def serve(
    listener: socket.socket,
    on_ready: Callable[[], None],
    tls_cert: str | None = None,
    tls_key: str | None = None,
    on_stop: Callable[[], None] = lambda: None,
) -> NoReturn:
    """Serve until SIGTERM or Ctrl-C, then exit the process."""
    config = uvicorn.Config(
        "fleet.asgi:application",
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
        forwarded_allow_ips=settings.TRUSTED_PROXIES,
        ws_max_size=4096,
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
    )
    server = _Server(config)
    server.on_ready = on_ready
    # After shutting down, uvicorn sends the signal again, to whatever handled it before.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    server.run([listener])
    on_stop()
    sys.stdout.flush()
    # A request thread in the middle of a transfer would hold up a normal exit. All that counts is committed.
    os._exit(0)
