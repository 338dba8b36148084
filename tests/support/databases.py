"""Empty, migrated databases. Migrating takes longer than the rest of a server's start, so it is done once.

The copies are kept in .pytest_cache, under a digest of the migrations and of the libraries' versions.
"""

import contextlib
import functools
import hashlib
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg

from tests.support.programs import program

CHECKOUT = Path(__file__).parents[2]


def _kept(suffix, make):
    """The path of a copy. If there is none, `make` is given a path to write it to."""
    sources = [CHECKOUT / "requirements.txt", *sorted(CHECKOUT.glob("fleet/*/migrations/*.py"))]
    digest = hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in sources)).hexdigest()
    path = CHECKOUT / ".pytest_cache" / "databases" / f"{digest[:16]}.{suffix}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            make(draft := Path(folder, "copy"))
            draft.replace(path)
    return path


def _migrate(home, **settings):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPUFLEET_")}
    env |= {"GPUFLEET_HOME": str(home), "DJANGO_SETTINGS_MODULE": "fleet.settings", **settings}
    subprocess.run([sys.executable, "-m", "django", "migrate", "--skip-checks", "-v0"], env=env, check=True)


@functools.cache
def empty_sqlite():
    """The path of a database file, to copy."""

    def make(copy):
        _migrate(home := copy.with_name("home"))
        with contextlib.closing(sqlite3.connect(home / "gpufleet.sqlite3")) as database:
            database.execute("VACUUM INTO ?", [str(copy)])

    return _kept("sqlite3", make)


def fill_postgresql(url):
    """Gives a database its tables, unless it has some."""

    def make(copy):
        _migrate(copy.with_name("home"), GPUFLEET_DATABASE_URL=url)
        subprocess.run([program("pg_dump", "postgresql"), "--no-owner", "-f", copy, url], check=True)

    def is_empty():
        with psycopg.connect(url) as session:
            return session.execute("SELECT to_regclass('django_migrations')").fetchone() == (None,)

    if is_empty() and (dump := _kept("sql", make)) and is_empty():
        load = [program("psql", "postgresql"), "-X", "-1", "-v", "ON_ERROR_STOP=1", "-f", dump, url]
        subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
