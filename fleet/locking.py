"""The one lock under which nodes, jobs and the ledger change."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection, transaction

_ADVISORY_KEY = 0x677075666C656574


@contextmanager
def exclusive() -> Iterator[None]:
    """A transaction that runs alone among its kind, so no order of row locks can deadlock.

    SQLite's IMMEDIATE transactions already do. These are all short, and do no network or bulk file work.
    """
    with transaction.atomic(savepoint=False):
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_ADVISORY_KEY])
        yield
