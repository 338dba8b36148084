"""Django's PostgreSQL backend, with a cheaper check of pooled connections, and prepared statements."""

import select
from typing import Any

import psycopg
from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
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
