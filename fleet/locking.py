"""The one lock under which nodes, jobs and the ledger change."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import connection, transaction

from fleet import rows

_ADVISORY_KEY = 0x677075666C656574
_EXCLUSIVE = f"SELECT pg_advisory_xact_lock({_ADVISORY_KEY})"
_SHARED = (
    f"SELECT pg_advisory_xact_lock_shared({_ADVISORY_KEY}), set_config('synchronous_commit', 'off', true)"
)
# SQLite makes a waiting writer sleep and try again. Waiting here, it goes on the moment that it may.
_sqlite_turn = threading.Lock()

Finisher = Callable[[set[Any]], None]
_unfinished: ContextVar[dict[Finisher, set[Any]] | None] = ContextVar("unfinished", default=None)


def exclusive() -> AbstractContextManager[None]:
    """A transaction that runs alone among its kind, so no order of row locks can deadlock.

    These are all short, and do no network or bulk file work.
    """
    return _locked(_EXCLUSIVE)


def for_readings() -> AbstractContextManager[None]:
    """For heartbeats that change no state: they run beside each other, and a crash may lose the last ones."""
    return _locked(_SHARED)


def is_held() -> bool:
    return _unfinished.get() is not None


def before_commit(finish: Finisher, *items: object) -> None:
    """Call `finish` once, last under this lock, with all the items given for it. With no lock, now."""
    unfinished = _unfinished.get()
    if unfinished is None:
        finish(set(items))
    else:
        unfinished.setdefault(finish, set()).update(items)


def given_for(finish: Finisher) -> set[Any]:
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
                with rows.cursor_of(connection) as cursor:
                    cursor.execute(statement)
            yield
            if not transaction.get_rollback():
                for finish, items in unfinished.items():
                    finish(items)
