"""Which process plans. However many servers share a PostgreSQL, it is the one that holds an advisory lock.

Nothing rests on there being only one: a deposed leader's last step is checked at its commit like any other.
"""

import logging
import threading
import time
from typing import Any

import psycopg
from django.db import connection

from fleet import news

log = logging.getLogger(__name__)
_LEADER_KEY = 0x67706C64
TRY_EVERY_S, RENEW_EVERY_S = 0.5, 1.0
# A leader that is frozen or cut off stands down after the first, and is unseated after the second.
VALID_S, UNSEATED_S = 5.0, 8


def own_session() -> "psycopg.Connection[Any]":
    """Outside the pool, for what belongs to a session: its locks, and what it listens for."""
    return psycopg.connect(**connection.get_connection_params(), autocommit=True)


def is_taken() -> bool:
    if connection.vendor != "postgresql":
        return True
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_locks JOIN pg_database ON database = pg_database.oid "
            "WHERE locktype = 'advisory' AND granted AND objid = %s AND datname = current_database()",
            [_LEADER_KEY],
        )
        return cursor.fetchone() is not None


class Leadership:
    def __init__(self) -> None:
        # With SQLite, the lock on the home allows only one server.
        self._until_s = 0.0 if connection.vendor == "postgresql" else float("inf")

    def is_ours(self) -> bool:
        return time.monotonic() < self._until_s

    def seek(self) -> None:
        if not self.is_ours():
            threading.Thread(target=self._keep_seeking, name="leadership", daemon=True).start()

    def _keep_seeking(self) -> None:
        while True:
            try:
                with own_session() as session:
                    session.execute(f"SET idle_session_timeout = '{UNSEATED_S}s'")
                    while session.execute("SELECT pg_try_advisory_lock(%s)", [_LEADER_KEY]).fetchone() != (
                        True,
                    ):
                        time.sleep(TRY_EVERY_S)
                    self._lead(session)
            except psycopg.Error as error:
                if self._until_s:
                    log.warning("This process has stopped planning: %s", error, extra={"event": "deposed"})
                self._until_s = 0
                time.sleep(TRY_EVERY_S)

    def _lead(self, session: "psycopg.Connection[Any]") -> None:
        session.execute(f"LISTEN {news.PLANNER_CHANNEL}")
        log.info("This process plans.", extra={"event": "leading"})
        while True:
            was_ours, asked_s = self.is_ours(), time.monotonic()
            session.execute("SELECT 1")
            self._until_s = asked_s + VALID_S
            if not was_ours:
                news.wake_planner()
            for _ in session.notifies(timeout=RENEW_EVERY_S):
                news.wake_planner()
