"""A forked process for each role. One that ends is started again, and all end with their parent."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

log = logging.getLogger(__name__)
RESTART_AFTER_S = 0.5
STOP_WITHIN_S = 8
_Role = Callable[[], object]


class Children:
    def __init__(self, roles: list[_Role]) -> None:
        # Each child reads this pipe, and so learns when the parent is gone, even by SIGKILL.
        self._their_end, self._our_end = os.pipe()
        self._stopping = False
        self._roles: dict[int, _Role] = {}
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)
        signal.signal(signal.SIGALRM, lambda *_: self._signal_all(signal.SIGKILL))
        for role in roles:
            self._start(role)

    def keep_running(self) -> None:
        while self._roles:
            pid, status = os.wait()
            if (role := self._roles.pop(pid, None)) and not self._stopping:
                code = os.waitstatus_to_exitcode(status)
                log.warning("Process %s ended with %s; starting another.", pid, code)
                time.sleep(RESTART_AFTER_S)
                self._start(role)

    def _start(self, role: _Role) -> None:
        if not self._stopping:
            self._roles[os.fork() or self._become(role)] = role

    def _become(self, role: _Role) -> NoReturn:
        try:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            os.close(self._our_end)
            threading.Thread(target=self._leave_with_parent, daemon=True).start()
            role()
        except Exception:
            log.exception("A server process failed.")
        finally:
            os._exit(1)

    def _leave_with_parent(self) -> None:
        os.read(self._their_end, 1)
        os._exit(0)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        signal.alarm(STOP_WITHIN_S)
        self._signal_all(signal.SIGTERM)

    def _signal_all(self, number: signal.Signals) -> None:
        for pid in self._roles:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
