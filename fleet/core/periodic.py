"""The server's background threads."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from django.db import InterfaceError, OperationalError, connection
from redis import RedisError

log = logging.getLogger(__name__)
SHORT_STEP_S = 0.03


@dataclass(frozen=True)
class Loop:
    name: str
    step: Callable[[], object]
    every_s: float
    wake: threading.Event | None = None
    rest: Callable[[], float] = lambda: 0
    """How many times its own duration a long step is followed by a pause, to bound its share of a core."""
    longest_rest_s: float = float("inf")
    least_gap_s: float = 0
    delay_s: float = 0
    """After a wake-up, so that more urgent work on the same event goes first."""

    def start(self, is_due: Callable[[], bool] = lambda: True) -> None:
        threading.Thread(target=self._run, args=[is_due], name=self.name, daemon=True).start()

    def _run(self, is_due: Callable[[], bool]) -> None:
        wake = self.wake or threading.Event()
        last_error = ""
        while True:
            while not is_due():
                connection.close()
                time.sleep(0.1)
            wake.clear()
            began_s = time.thread_time()
            try:
                self.step()
                last_error = ""
            except Exception as error:
                if repr(error) != last_error:
                    is_outage = isinstance(error, OperationalError | InterfaceError | RedisError)
                    message = "The %s failed, and will try again: %s"
                    log.warning(message, self.name, error, exc_info=not is_outage)
                last_error = repr(error)
                connection.close()
                time.sleep(0.5)
                continue
            rest_s = min(self.rest() * (time.thread_time() - began_s - SHORT_STEP_S), self.longest_rest_s)
            if (pause_s := max(self.least_gap_s, rest_s)) > 0:
                time.sleep(pause_s)
            if wake.wait(self.every_s) and self.delay_s:
                time.sleep(self.delay_s)
