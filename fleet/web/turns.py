import threading
from typing import Any


class ReadsInTurn:
    """Threads share one interpreter, so many pages drawn at once would starve whoever holds the lock.

    Only making the answer takes a turn; sending it to a slow reader does not.
    """

    def __init__(self, application: Any, at_once: int) -> None:
        self._application, self._turns = application, threading.Semaphore(at_once)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Any:
        if environ["REQUEST_METHOD"] != "GET":
            return self._application(environ, start_response)
        with self._turns:
            return self._application(environ, start_response)
