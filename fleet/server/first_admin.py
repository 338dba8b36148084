"""The admin that a server starts with, and the credentials by which the CLI on its host finds it."""

from pathlib import Path

from django.conf import settings

from fleet.accounts import tokens
from fleet.accounts.models import User
from gpufleet.connection import Connection, saved_path
from gpufleet.errors import UserError


def admin_client(url: str, tls_cert: str | None) -> tuple[User, Connection]:
    """Return an admin and their connection, saved in client.json. Its token is kept while it is valid."""
    path = settings.HOME / "client.json"
    saved = Connection.load(path)
    known = tokens.api_token(saved.token) if saved else None
    admin = known.user if known else None
    if saved and admin and admin.is_superuser:
        token = saved.token
    else:
        admins = User.objects.filter(is_superuser=True, is_active=True)
        admin = admins.order_by("pk").first() or _first_admin()
        token = tokens.issue_token(admin, "client.json of the server")
    client = Connection(url, token, tls_cert and str(Path(tls_cert).resolve()))
    try:
        if client != saved:
            client.save(path)
    except OSError as error:
        print(f"Warning: {path} could not be written ({error.strerror}), so it is out of date.")
    try:
        client.save(saved_path("local"))
        if (login := Connection.load(saved_path("login"))) and login.url != url:
            print(f"The CLI is logged in to {login.url}. After `gpufleet logout` it uses this server.")
    except (OSError, UserError) as error:
        where = f"Its address and token are in {path}."
        print(f"Note: the CLI won't find this server by itself ({error}). {where}")
    return admin, client


def _first_admin() -> User:
    """Make the user `admin`, with no password. Whoever can read the home can get a login link."""
    admin = User.objects.filter(username="admin").first() or User.objects.create_user("admin")
    admin.is_superuser = admin.is_active = True
    admin.save()
    return admin
