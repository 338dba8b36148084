"""Migrate, make the first admin, start the local worker, and serve."""

import importlib.util
import re
import socket
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError

import scheduler
from fleet.accounts import tokens
from fleet.accounts.models import User
from fleet.up import demo, serving
from fleet.up.workers import LocalWorkers
from gpufleet.connection import Connection, is_loopback, saved_path
from gpufleet.errors import UserError

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    tls_cert: str | None
    tls_key: str | None
    worker: bool
    demo: bool


def up(options: Options) -> None:
    _check(options)
    listener = serving.listen(options.host, options.port)
    try:
        call_command("migrate", verbosity=0, skip_checks=True)
    except DatabaseError as error:
        raise UserError(f"Can't use the database: {error}. Check GPUFLEET_DATABASE_URL.") from None
    port = listener.getsockname()[1]
    admin, client = _admin_client(
        _url(options, _EVERY_ADDRESS.get(options.host, options.host), port), options
    )
    workers = LocalWorkers(client, admin)
    if options.worker:
        workers.add(
            settings.HOME / "worker",
            re.sub(r"[^A-Za-z0-9_-]", "", socket.gethostname().split(".")[0])[:63] or "local",
        )
    if options.demo:
        demo.add_nodes(workers)
    public_url = _url(options, socket.getfqdn() if options.host in _EVERY_ADDRESS else options.host, port)
    public_url = settings.PUBLIC_URL = settings.PUBLIC_URL or public_url
    link = public_url + tokens.issue_login_link(admin)

    def on_ready() -> None:
        print(f"gpufleet is up at {public_url}, with its data in {settings.HOME}")
        print(f"Log in (the link works once): {link}", flush=True)
        workers.start()
        if options.demo:
            threading.Thread(target=demo.run, args=[admin, public_url], daemon=True).start()

    def on_stop() -> None:
        workers.stop()
        print("Stopped. Running jobs go on, and are picked up at the next start.")

    serving.serve(listener, on_ready, options.tls_cert, options.tls_key, on_stop)


def _check(options: Options) -> None:
    serving.check_certificate(options.tls_cert, options.tls_key)
    if settings.POLICY not in scheduler.POLICIES:
        raise UserError(f"{settings.POLICY!r} is no policy. Choose one of: {', '.join(scheduler.POLICIES)}.")
    if (options.worker or options.demo) and not importlib.util.find_spec("pynvml"):
        raise UserError(
            'The worker is not installed. Run pip install ".[all]" in a clone, or give --no-worker.'
        )
    if not is_loopback(options.host) and not options.tls_cert:
        print(
            f"Warning: serving on {options.host} without TLS, so tokens and passwords cross the network in "
            "the clear. Give --tls-cert and --tls-key.",
            file=sys.stderr,
        )


def _url(options: Options, host: str, port: int) -> str:
    return f"{'https' if options.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _admin_client(url: str, options: Options) -> tuple[User, Connection]:
    """The admin in client.json, with the same token as long as that is valid."""
    path = settings.HOME / "client.json"
    saved = Connection.load(path)
    admin = tokens.user_of(saved.token) if saved else None
    if saved and admin and admin.is_superuser:
        token = saved.token
    else:
        admin = (
            User.objects.filter(is_superuser=True, is_active=True).order_by("pk").first() or _first_admin()
        )
        token = tokens.issue_token(admin, "client.json of gpufleet up")
    client = Connection(url, token, options.tls_cert and str(Path(options.tls_cert).resolve()))
    client.save(path)
    try:
        client.save(saved_path("local"))
        if (login := Connection.load(saved_path("login"))) and login.url != url:
            print(f"The CLI is logged in to {login.url}. After `gpufleet logout` it uses this server.")
    except (OSError, UserError) as error:
        print(
            f"Note: the CLI won't find this server by itself ({error}). Its address and token are in {path}."
        )
    return admin, client


def _first_admin() -> User:
    """With no password: the way in is the login link. Whoever can read the home can have one."""
    admin = User.objects.filter(username="admin").first() or User.objects.create_user("admin")
    admin.is_superuser = admin.is_active = True
    admin.save()
    return admin
