"""A kombu transport that takes this node's Celery messages from the server itself, over HTTP."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from kombu.transport import virtual

from gpufleet import wire
from gpufleet.errors import UserError
from worker.client import Server

_inbox: queue.SimpleQueue[object] = queue.SimpleQueue()


def listen(server: Server, on_reconnect: Callable[[], None]) -> None:
    """Keep one request waiting at the server. Messages sent while there was none may be lost."""

    def poll() -> None:
        connected = False
        while True:
            try:
                for message in server.messages(wire.POLL_S if connected else 0):
                    _inbox.put(message)
            except (UserError, ValueError):
                connected = False
                time.sleep(0.5)
                continue
            if not connected:
                connected = True
                on_reconnect()

    threading.Thread(target=poll, name="long-poll", daemon=True).start()


class Channel(virtual.Channel):
    do_restore = False  # The sync makes up for a message that was taken and not run.

    def _get_many(self, queues: list[str], timeout: float | None = None) -> None:
        self.connection._deliver(_inbox.get(timeout=timeout), queues[0])

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        raise NotImplementedError("A worker only receives messages.")


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "gpufleet"
    polling_interval = 0.01
