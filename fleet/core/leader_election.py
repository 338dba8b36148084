"""Leader election. Of the processes that share a PostgreSQL, a role's leader holds its advisory lock.

Nothing rests on there being only one: a deposed leader's last step is checked at its commit like any other.
"""

import logging
import threading
import time
from typing import Any, NamedTuple

import psycopg
from django.db import connection

from fleet.core import notify

log = logging.getLogger(__name__)
TRY_EVERY_S, RENEW_EVERY_S = 0.5, 1.0
# A leader that is frozen or cut off stops after the first, and loses its lock after the second.
VALID_S, LOCK_LOST_S = 5.0, 8


class Role(NamedTuple):
    name: str
    lock_key: int
    wake: threading.Event


PLANNING = Role("planning", 0x67706C64, notify.replan)
FORECASTING = Role("forecasting", 0x67706663, notify.reforecast)


def own_session() -> "psycopg.Connection[Any]":
    """Connect outside the pool, for what belongs to a session: its locks, and what it listens for."""
    return psycopg.connect(**connection.get_connection_params(), autocommit=True)


def is_taken() -> bool:
    """Tell whether any process leads the planning."""
    if connection.vendor != "postgresql":
        return True
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_locks JOIN pg_database ON database = pg_database.oid "
            "WHERE locktype = 'advisory' AND granted AND objid = %s AND datname = current_database()",
            [PLANNING.lock_key],
        )
        return cursor.fetchone() is not None


class Leadership:
    def __init__(self, role: Role) -> None:
        self._role = role
        # With SQLite, the lock on the home allows only one server.
        self._until_s = 0.0 if connection.vendor == "postgresql" else float("inf")

    def is_ours(self) -> bool:
        return time.monotonic() < self._until_s

    def seek(self) -> None:
        """Keep trying, in a thread, to become the leader and stay so."""
        if not self.is_ours():
            threading.Thread(target=self._keep_seeking, name="leadership", daemon=True).start()

    def _keep_seeking(self) -> None:
        while True:
            try:
                with own_session() as session:
                    session.execute(f"SET idle_session_timeout = '{LOCK_LOST_S}s'")
                    ask = f"SELECT 1 WHERE pg_try_advisory_lock({self._role.lock_key})"
                    while not session.execute(ask).fetchone():
                        time.sleep(TRY_EVERY_S)
                    self._lead(session)
            except psycopg.Error as error:
                if self._until_s:
                    stopped = {"event": f"stopped {self._role.name}"}
                    log.warning("This process has stopped %s: %s", self._role.name, error, extra=stopped)
                self._until_s = 0
                time.sleep(TRY_EVERY_S)

    def _lead(self, session: "psycopg.Connection[Any]") -> None:
        session.execute(f"LISTEN {notify.PLANNER_CHANNEL}")
        log.info("This process does the %s.", self._role.name, extra={"event": self._role.name})
        while True:
            was_ours, asked_s = self.is_ours(), time.monotonic()
            session.execute("SELECT 1")
            self._until_s = asked_s + VALID_S
            if not was_ours:
                self._role.wake.set()
            for _ in session.notifies(timeout=RENEW_EVERY_S):
                self._role.wake.set()
