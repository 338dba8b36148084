import re
import threading
from typing import Any

from gpufleet.connection import API

_LIST = re.compile(rf"{API}/(jobs|nodes)$")


class LongReadsInTurn:
    """Threads share one interpreter, so many of these at once would starve the rest, even the lock's holder.

    A page that waits for its refresh also asks less often.
    """

    def __init__(self, application: Any) -> None:
        self._application, self._refreshes, self._lists = application, threading.Lock(), threading.Lock()

    def __call__(self, environ: Any, start_response: Any) -> Any:
        is_list = _LIST.match(environ["PATH_INFO"])
        if environ["REQUEST_METHOD"] != "GET" or not (is_list or "part=" in environ["QUERY_STRING"]):
            return self._application(environ, start_response)
        with self._lists if is_list else self._refreshes:
            return self._application(environ, start_response)
