"""The one lock under which nodes, jobs and reservations change."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from django.db import OperationalError, connection, transaction
from psycopg.errors import LockNotAvailable

_ADVISORY_KEY = 0x677075666C656574
_EXCLUSIVE = f"SELECT pg_advisory_xact_lock({_ADVISORY_KEY})"
_UNLOCKED = "SELECT set_config('lock_timeout', '50ms', true), set_config('synchronous_commit', 'off', true)"
# SQLite makes a waiting writer sleep and try again. Waiting here, it goes on the moment that it may.
_sqlite_turn = threading.Lock()

Finisher = Callable[[set[Any]], None]
_unfinished: ContextVar[dict[Finisher, set[Any]] | None] = ContextVar("unfinished", default=None)


def exclusive() -> AbstractContextManager[None]:
    """Open a transaction that runs alone among its kind, so no order of row locks can deadlock.

    These are all short, and do no network or bulk file work.
    """
    return _locked(_EXCLUSIVE)


class InUse(Exception):
    """Another transaction has one of the rows."""


@contextmanager
def unlocked_transaction() -> Iterator[None]:
    """Open a transaction for figures that change no state, such as readings. A crash may lose the last.

    On PostgreSQL it does not wait for the lock. It gives up on a row that is in use, so it can't deadlock.
    """
    try:
        with _locked(_UNLOCKED):
            yield
    except OperationalError as error:
        if isinstance(error.__cause__, LockNotAvailable):
            raise InUse from None
        raise


def for_one_row() -> AbstractContextManager[None]:
    """Guard one unlocked statement on one row. On PostgreSQL that needs no transaction."""
    return nullcontext() if connection.vendor == "postgresql" else unlocked_transaction()


def is_held() -> bool:
    return _unfinished.get() is not None


def before_commit(finish: Finisher, *items: object) -> None:
    """Call `finish` once, just before the commit, with all the items given for it. With no lock, now."""
    unfinished = _unfinished.get()
    if unfinished is None:
        finish(set(items))
    else:
        unfinished.setdefault(finish, set()).update(items)


def given_for(finish: Finisher) -> set[Any]:
    """Return the items that `before_commit` has collected for `finish` in this transaction."""
    return (_unfinished.get() or {}).get(finish, set())


@contextmanager
def _locked(statement: str) -> Iterator[None]:
    if is_held():
        yield
        return
    on_postgresql = connection.vendor == "postgresql"
    unfinished: dict[Finisher, set[Any]] = {}
    with ExitStack() as held:
        if not on_postgresql:
            held.enter_context(_sqlite_turn)
        held.callback(_unfinished.reset, _unfinished.set(unfinished))
        with transaction.atomic():
            # What runs after the commit may take the lock itself, so this goes first.
            transaction.on_commit(held.close)
            if on_postgresql:
                with connection.cursor() as cursor:
                    cursor.execute(statement)
            yield
            if not transaction.get_rollback():
                for finish, items in unfinished.items():
                    finish(items)
