"""The server's background threads."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from django.db import connection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    name: str
    step: Callable[[], object]
    every_s: float
    wake: threading.Event | None = None
    rest: float = 0
    """How many times its own duration a step is followed by a pause, to bound its share of a core."""

    def start(self) -> None:
        threading.Thread(target=self._run, name=self.name, daemon=True).start()

    def _run(self) -> None:
        wake = self.wake or threading.Event()
        last_error = ""
        while True:
            wake.clear()
            began_s = time.thread_time()
            try:
                self.step()
                last_error = ""
            except Exception as error:
                if repr(error) != last_error:
                    log.exception("The %s failed, and will try again.", self.name)
                last_error = repr(error)
                connection.close()
                time.sleep(0.5)
            time.sleep(self.rest * (time.thread_time() - began_s))
            wake.wait(self.every_s)
