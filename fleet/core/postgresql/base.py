"""Django's PostgreSQL backend, with prepared statements, and cheaper times and checks of connections."""

import select
from datetime import UTC, datetime
from typing import Any, Self

import psycopg
from django.db.backends.postgresql import base
from psycopg.abc import Buffer
from psycopg.adapt import Loader


class _TimeLoader(Loader):
    """Django's own takes each time apart in Python. It keeps its connections in UTC."""

    timezone = UTC

    def load(self, data: Buffer) -> datetime:
        return datetime.fromisoformat(str(data, "ascii"))


class _OrmCursor(psycopg.ClientCursor[Any]):
    def execute(self, *arguments: Any, **options: Any) -> Self:
        """A connection that prepares statements would keep the last hundred of these, values and all."""
        threshold, self.connection.prepare_threshold = self.connection.prepare_threshold, None
        try:
            return super().execute(*arguments, **options)
        finally:
            self.connection.prepare_threshold = threshold


class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self) -> dict[str, Any]:
        params = super().get_connection_params()
        params["context"].register_loader("timestamptz", _TimeLoader)
        return params | {"cursor_factory": _OrmCursor}

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """The pool's own check costs a round trip, and pauses longer after each dead connection it finds."""
        pool: Any = self.pool
        while True:
            connection = super().get_new_connection(conn_params)
            incoming = select.poll()
            incoming.register(connection.fileno(), select.POLLIN)
            # All that the database sends to an idle connection is its end.
            if pool is None or not incoming.poll(0):
                return connection
            connection.close()
            pool.putconn(connection)

    def prepared_cursor(self) -> Any:
        """Its statements are parsed and planned once for each connection. The ORM's are left as they are."""
        wrapper: Any = self
        self.ensure_connection()
        with self.wrap_database_errors:
            return wrapper._prepare_cursor(psycopg.Cursor(self.connection))
