"""What both ways of starting do first: check the settings, migrate, and make the first admin."""

import contextlib
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import psycopg
from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, connection

import scheduler
from fleet.accounts import tokens
from fleet.accounts.models import User
from fleet.core import blobs, disk, symptoms
from fleet.core.leader_election import own_session
from fleet.maintenance import schema
from fleet.server import http_server, service_ports
from fleet.server.first_admin import admin_client
from gpufleet.connection import Connection, is_loopback
from gpufleet.errors import UserError

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_STARTING_KEY = 0x67706D67
OLDEST_POSTGRESQL = 14


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    tls_cert: str | None
    tls_key: str | None


@dataclass(frozen=True)
class Opened:
    listeners: list[socket.socket]
    """The server's own port, and those of services."""
    admin: User
    client: Connection

    def greeting(self, with_link: bool) -> str:
        said = f"gpufleet is up at {settings.PUBLIC_URL}, with its data in {settings.HOME}"
        if with_link:
            link = settings.PUBLIC_URL + tokens.issue_login_link(self.admin)
            said += f"\nLog in (the link works once): {link}"
        return said


def open_up(options: Options) -> Opened:
    """Check the options, start listening, migrate the database, and find or make an admin."""
    _check(options)
    disk.keep_ballast()
    symptoms.set_up()
    with contextlib.suppress(OSError):  # Deleting files needs it, and must work once the disk is full.
        blobs.stored("to-delete").mkdir(parents=True, exist_ok=True)
    # Made now, so that a backup by another account does not come to own it.
    (settings.HOME / "deletion.lock").touch()
    listener = http_server.listen(options.host, options.port)
    port = listener.getsockname()[1]
    try:
        with _one_server_at_a_time():
            schema.check_known(schema.applied(), "This database")
            call_command("migrate", verbosity=0, skip_checks=True)
            local_url = _url(options, _EVERY_ADDRESS.get(options.host, options.host), port)
            admin, client = admin_client(local_url, options.tls_cert)
    except (DatabaseError, psycopg.Error) as error:
        raise UserError(f"Can't use the database: {error}. Check GPUFLEET_DATABASE_URL.") from None
    public_host = socket.getfqdn() if options.host in _EVERY_ADDRESS else options.host
    settings.PUBLIC_URL = settings.PUBLIC_URL or _url(options, public_host, port)
    listeners = [listener, *service_ports.open_all(options.host, port, bool(options.tls_cert))]
    return Opened(listeners, admin, client)


def _check(options: Options) -> None:
    http_server.check_certificate(options.tls_cert, options.tls_key)
    if settings.POLICY not in scheduler.POLICIES:
        raise UserError(f"{settings.POLICY!r} is no policy. Choose one of: {', '.join(scheduler.POLICIES)}.")
    if not (is_loopback(options.host) or options.tls_cert or settings.PUBLIC_URL.startswith("https:")):
        print(
            f"Warning: serving on {options.host} without TLS, so tokens and passwords cross the network in "
            "the clear. Give --tls-cert and --tls-key.",
            file=sys.stderr,
        )


@contextlib.contextmanager
def _one_server_at_a_time() -> Iterator[None]:
    if connection.vendor != "postgresql":
        yield
        return
    with own_session() as session:
        if session.info.server_version < OLDEST_POSTGRESQL * 10_000:
            raise UserError(f"This PostgreSQL is too old. Upgrade it to {OLDEST_POSTGRESQL} or later.")
        session.execute("SELECT pg_advisory_lock(%s)", [_STARTING_KEY])
        if session.execute(
            "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() "
            "AND starts_with(application_name, 'gpufleet ') AND application_name <> %s",
            [f"gpufleet {settings.HOME_ID}"],
        ).fetchone():
            raise UserError(
                "Another server uses this database with another home, so each would have only some of the "
                "logs and files. Give both the same --home, on a shared volume if they are on two hosts."
            )
        if (settings.HOME / "gpufleet.sqlite3").exists() and not schema.applied():
            raise UserError(
                f"{settings.HOME} holds an embedded database, and PostgreSQL is empty. Move it over with "
                "`gpufleet backup` and `gpufleet restore`, or give another --home."
            )
        yield


def _url(options: Options, host: str, port: int) -> str:
    return f"{'https' if options.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
