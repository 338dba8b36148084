"""Django's PostgreSQL backend, with a check of pooled connections that costs no round trip."""

import select
from typing import Any

from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Take a live connection. The pool's own check also pauses longer after each dead one it finds."""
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
