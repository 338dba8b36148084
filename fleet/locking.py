"""The one lock under which nodes, jobs and the ledger change."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django.db import connection, transaction

_ADVISORY_KEY = 0x677075666C656574
_held = ContextVar("held", default=False)


@contextmanager
def exclusive() -> Iterator[None]:
    """A transaction that runs alone among its kind, so no order of row locks can deadlock.

    SQLite's IMMEDIATE transactions already do. These are all short, and do no network or bulk file work.
    """
    if _held.get():
        yield
        return
    token = _held.set(True)
    try:
        with transaction.atomic():
            if connection.vendor == "postgresql":
                with connection.cursor() as cursor:
                    cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_ADVISORY_KEY])
            yield
    finally:
        _held.reset(token)
