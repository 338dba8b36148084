"""Waits for network threads at shutdown, briefly, since one may be stuck on a frozen peer."""

import threading
import time
from collections.abc import Iterable

_TIMEOUT_S = 2


def join_all(threads: Iterable[threading.Thread]) -> None:
    """Wait for the threads to end, for at most `_TIMEOUT_S` in all."""
    deadline_s = time.monotonic() + _TIMEOUT_S
    for thread in threads:
        thread.join(max(0, deadline_s - time.monotonic()))
